"""Runs small language models on CPUs. A library that works alone: no HTTP, no asyncio."""
