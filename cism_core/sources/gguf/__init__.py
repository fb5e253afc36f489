"""GGUF files, which llama.cpp and Ollama use, as a source."""
