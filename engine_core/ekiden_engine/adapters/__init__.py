"""LoRA adapters: their files, and their way into the slots of a model's layers."""
