"""The demo and the two studies, which are scripts over the public functions."""

GPT2 = "openai-community/gpt2"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
