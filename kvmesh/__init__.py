"""An LLM server with separate prefill and decode pools that pass paged KV blocks."""
