"""Start Python programs as forks of a process that has already imported torch and Megatron.

Those imports take about ten seconds, and a fork takes milliseconds and shares their memory.
multiprocessing's fork server would not do: its children inherit the tests' `__main__`, and end
without running a program's exit handlers.
"""

import atexit
import gc
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client, Connection
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Fork:
    """A forked program, with the part of Popen's interface that the tests use."""

    def __init__(self, connection, pid):
        self._connection, self.pid, self.returncode = connection, pid, None

    def poll(self):
        if self.returncode is None and self._connection.poll():
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            self.returncode = self._connection.recv()
            self._connection.close()
        return self.returncode


class ForkServer:
    """`preload` names the function, as "module:name", that the server calls before it forks."""

    def __init__(self, preload, environment):
        self._folder = tempfile.TemporaryDirectory(prefix="forks")
        self._address = os.path.join(self._folder.name, "socket")
        self._log = Path(self._folder.name, "log")
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(self._address)
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(listener.fileno()), preload],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,  # which closes when we end, however we do
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=environment,
            )
        atexit.register(self.close)

    def start(self, arguments, environment, cwd, stdout, stderr):
        """Run `python ARGUMENTS`, whose output is appended to the two named files."""
        try:
            connection = Client(self._address)
            connection.send((arguments, environment, cwd, stdout, stderr))
            return Fork(connection, pid=connection.recv())
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The fork server died:\n{self._log.read_text()}") from None

    def close(self):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


def _next_request(listener):
    """Serve for ever, and return only in the fork that is to run a request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombie stays
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with Connection(listener.accept()[0].detach()) as connection:
            request = connection.recv()
            if os.fork():
                continue
            # Only a parent learns a process's exit status, so this fork waits for a second one.
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                return request
            try:
                connection.send(pid)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    sys.exit()


def _run(arguments, environment, cwd, stdout, stderr):
    """Do what the interpreter does with `-m MODULE ...`, `-c SOURCE ...` or `SCRIPT ...`."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, path in enumerate((os.devnull, stdout, stderr)):
        with open(path, "a+") as file:
            os.dup2(file.fileno(), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


def main(descriptor, preload):
    gc.disable()  # importing is a fifth faster
    pkgutil.resolve_name(preload)()
    gc.freeze()  # a collection would write to every page, and so unshare it
    gc.enable()
    sys.stdout.flush()
    _run(*_next_request(socket.socket(fileno=int(descriptor))))


if __name__ == "__main__":
    main(*sys.argv[1:])
