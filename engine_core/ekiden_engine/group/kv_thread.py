"""Starts the threads on which a rank moves KV while its steps run."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


def start_kv_thread(work: Callable[[], None]) -> None:
    """Run `work` on a new thread that uses the caller's GPU, if it has one. The process ends when `work` does.

    A new thread's current device is GPU 0, where its first use of a stream would take memory for a CUDA context.
    """
    cuda: Any = sys.modules.get("torch.cuda")  # A handoff's code does not import torch.
    device = cuda.current_device() if cuda and cuda.is_initialized() else None

    def run() -> None:
        try:
            if device is not None:
                cuda.set_device(device)
            work()
        except (EOFError, ConnectionError):  # Rank 0 has gone.
            pass
        except Exception:
            logger.exception("A transfer of KV failed")
        finally:
            os._exit(1)

    threading.Thread(target=run, name="ekiden-kv", daemon=True).start()
