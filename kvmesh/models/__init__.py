"""One decoder, a description for each family, and the loading of weights."""
