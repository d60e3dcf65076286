"""Random LoRA adapters, written by PEFT."""

import peft
import torch

_NOT_ADAPTED = ("lm_head", "vision", "visual", "projector", "router", "mixer.out_proj")  # PEFT refuses Mamba's.


def linear_modules(model):
    """The names of the decoder's projections."""
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in names if not any(part in name for part in _NOT_ADAPTED)]


def save_adapter(model, folder, seed=0, strength=0.5, **options):
    """Adapt a model of transformers in place, save the adapter, and return PEFT's model. `options` are `LoraConfig`'s.

    With `lora_alpha` equal to `r`, each update is about `strength` times as large as its layer's inputs.
    """
    options = {"r": 8, "lora_alpha": 8, "target_modules": linear_modules(model)} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, matrix in adapted.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                size = strength if ".lora_B." in name else 1
                matrix.normal_(std=size * matrix.shape[-1] ** -0.5, generator=generator)
    adapted.save_pretrained(folder)
    return adapted
