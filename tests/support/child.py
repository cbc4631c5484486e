"""Fits in another process, which can be killed."""

import itertools
import multiprocessing
import os
import signal as signals

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("mcbm.api", "mcbm.workflows.fit", "mcbm.methods.mcbm", "mcbm.annotators.llm.server"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "clip", "resnet")),
        *(
            "transformers.models.auto.image_processing_auto",
            "transformers.models.auto.tokenization_auto",
        ),
    ]
)


def _fit(environment, data, settings, signal, at_write):
    import torch

    import mcbm

    os.environ.update(environment)
    signals.signal(signals.SIGINT, signals.default_int_handler)  # Background jobs ignore it.
    torch.set_num_threads(1)
    writes, real = itertools.count(1), os.fsync

    def fsync(file):
        if next(writes) == at_write:
            os.kill(os.getpid(), signal)
        real(file)

    os.fsync = fsync
    mcbm.fit(data, **settings)


def start_fit(data, settings, signal=None, at_write=None):
    """If given, the signal strikes when the n-th file is written but not yet in place."""
    process = _CONTEXT.Process(
        target=_fit, args=(dict(os.environ), data, settings, signal, at_write)
    )
    process.start()
    return process


def _teach(environment, run, *lesson):
    import mcbm

    os.environ.update(environment)
    opened = mcbm.Run(run)
    with opened.batch():
        opened.teach(*lesson)
        os.kill(os.getpid(), signals.SIGKILL)


def start_teaching(run, name, present, absent):
    """Teach inside a batch, and die before it ends."""
    process = _CONTEXT.Process(target=_teach, args=(dict(os.environ), run, name, present, absent))
    process.start()
    return process
