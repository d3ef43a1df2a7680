"""PEFT's LoRA on experts, as a term of their products."""
