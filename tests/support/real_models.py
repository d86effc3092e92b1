"""Names of the pretrained models that tests download."""

GPT2, PYTHIA, SMOLLM2 = "openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"
