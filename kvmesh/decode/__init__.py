"""The side of a hand-off that reserves pages, asks for KV and generates."""
