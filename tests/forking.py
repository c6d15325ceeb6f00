"""Python programs that start in no time, as forks of a process that has imported the libraries.

Imports take most of a toy run's time. A fork differs from a new interpreter in its command line, in what the libraries
read at import, and in its exit, so the tests of those start real ones.
"""

import gc
import importlib
import inspect
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import torch

_PRELOADED = ["accelerate.commands.launch", "torch.distributed.run", "torch.distributed.fsdp", "torch._dynamo", "av"]
_PRELOADED += ["timm", "timm.data", "sklearn.metrics", "evaluate", "torch.utils.tensorboard"]
_PRELOADED += ["transformers.models.wav2vec2.modeling_wav2vec2", "transformers.models.auto.image_processing_auto"]


class Forked(psutil.Process):
    """`python *arguments` in a session of its own, with its output in the file `log`. It answers as a Popen does."""

    def __init__(self, arguments, environment, log, prepare=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._fork = context.Process(target=_start, args=(arguments, environment, log, prepare))
        self._fork.start()
        super().__init__(self._fork.pid)

    def poll(self):
        return self._fork.exitcode

    def wait(self, timeout=None):
        self._fork.join(timeout)
        assert self.poll() is not None, "timed out"
        return self.poll()


class _ForkingPopen(subprocess.Popen):
    """A launcher's ranks are forked too. Watching, signalling and ending them is left to the launcher's own code."""

    def _execute_child(self, *details):
        wanted = SimpleNamespace(**inspect.signature(super()._execute_child).bind(*details).arguments)
        if wanted.args[0] != sys.executable:
            return super()._execute_child(*details)
        rank = multiprocessing.get_context("fork").Process(target=self._be_the_rank, args=[wanted])
        rank.start()
        self.pid, self._child_created = rank.pid, True
        if self.stderr:  # the launcher of a lone process reads its errors from a pipe
            os.close(wanted.errwrite)

    def _be_the_rank(self, wanted):
        subprocess.Popen = _ForkingPopen.__base__
        if wanted.start_new_session:
            os.setsid()
        if self.stderr:
            os.dup2(wanted.errwrite, 2)
            self.stderr.close()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        nothing = os.open(os.devnull, os.O_RDWR)
        for connection in psutil.Process().net_connections():  # the launcher's sockets must close when it dies
            os.dup2(nothing, connection.fd)
        _interpret([word for word in wanted.args[1:] if word != "-u"], dict(wanted.env))


def _start(arguments, environment, log, prepare):
    gc.freeze()  # collecting would copy every page that holds an object
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    if arguments[:2] == ["-m", "accelerate.commands.launch"]:
        from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

        subprocess.Popen = subprocess_handler.Popen = _ForkingPopen
        torch.set_num_threads = lambda _: None  # a rank cannot read from this launcher that one thread was asked for
    _interpret(arguments, environment)


def _interpret(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # it follows TMPDIR
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        importlib.import_module(arguments[1]).main()
    else:
        sys.argv, sys.path[:0] = arguments, [os.path.dirname(arguments[0])]
        runpy.run_path(arguments[0], run_name="__main__")
