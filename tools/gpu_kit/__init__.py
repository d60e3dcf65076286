"""`make gpu-kit`: what an offline GPU host needs, beside a checkout, to run `gpu_check`."""
