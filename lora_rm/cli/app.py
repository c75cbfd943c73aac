"""The `lora-rm` program: its commands, and how errors become exit codes."""

import atexit
import errno
import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from lora_rm import __version__
from lora_rm.cli import doctor, evaluate, importing, inspect, label, merge, plan, review, score, serve, train
from lora_rm.display import Notices, notify, showing_work, stderr
from lora_rm.errors import InputError, LoraRMError

_WRONG_PATH = {
    errno.ENOENT, errno.EACCES, errno.EPERM, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG,
    errno.EROFS, errno.ELOOP,
}  # fmt: skip
# Set through the environment because none of these libraries may be imported before a command runs.
_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Or importing bitsandbytes loads a compiler that we never use.
}


class _Program(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """By spelling alone, `merge` is nearer to `serve` than to `merge-adapters`."""
        longer = [name for name in self.commands if name.startswith(args[0])]
        if args[0] not in self.commands and len(longer) == 1:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {longer[0]!r}?")
        return super().resolve_command(ctx, args)


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The arguments as each command spells them. typer would add brackets and dots of its own."""
        arguments = [str(each.metavar) for each in self.params if each.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # By name, since typer has its own copy of click's classes in some versions.
            if type(error).__name__ == "NoSuchOption":
                text = error.format_message()  # type: ignore[attr-defined]
                ctx.fail(f"{text}\nA setting is written KEY=VALUE, without dashes, such as train.epochs=3.")
            raise

    def invoke(self, ctx: Any) -> Any:
        # Imports take seconds, and far longer the first time after installing.
        if stderr.is_terminal and self.name not in ("inspect", "label"):
            stderr.print("Loading PyTorch and transformers.", style="dim")
        return super().invoke(ctx)


app = typer.Typer(
    cls=_Program,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lora-rm {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train reward models on one consumer GPU.

    Every command takes KEY=VALUE settings, such as data.max_length=512. Set LORA_RM_DEBUG=1 to see
    tracebacks and other libraries' warnings.
    """


def _is_debugging() -> bool:
    return os.environ.get("LORA_RM_DEBUG", "0") not in ("", "0")


@contextmanager
def _notices() -> Iterator[None]:
    """Show our notices and no one else's, and leave the process as it was found."""
    logger, handler, silence = logging.getLogger("lora_rm"), Notices(), logging.NullHandler()
    level = logger.level
    # Under torchrun every process would say the same.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    added = []
    try:
        with warnings.catch_warnings():
            if not _is_debugging():
                # A download of gigabytes should still show its bar to a person who is watching.
                quiet = _QUIET if stderr.is_terminal else _QUIET | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
                added = [name for name in quiet if name not in os.environ]
                os.environ.update({name: quiet[name] for name in added})
                logging.getLogger().addHandler(silence)
                if not sys.warnoptions:
                    warnings.showwarning = lambda *args, **kwargs: None
            yield
    finally:
        for name in added:
            os.environ.pop(name, None)
        logging.getLogger().removeHandler(silence)
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _exit_on_terminate() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that half-written files are removed on the way out."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _fail(error: BaseException, message: str, code: int) -> NoReturn:
    if _is_debugging():
        sys.excepthook(type(error), error, error.__traceback__)
    notify(message, logging.ERROR)
    raise typer.Exit(code)


@contextmanager
def _running() -> Iterator[None]:
    """Around every command. Only a bug of ours ends in a traceback."""
    try:
        with _notices(), showing_work(), _exit_on_terminate():
            yield
        # A full disk or a closed pipe should show here, not while Python shuts down.
        sys.stdout.flush()
    except LoraRMError as error:
        _fail(error, str(error), 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:
        raise  # The reader, such as `head`, has what it wanted; typer ends without a word.
    except OSError as error:
        is_stdout = _drop_unwritable_output()
        place = f"{error.filename}: " if error.filename else "stdout: " * is_stdout
        _fail(error, place + (error.strerror or str(error)), 2 if error.errno in _WRONG_PATH else 1)
    except MemoryError as error:
        _fail(error, "Out of host memory. `lora-rm plan` shows what the settings need.", 1)
    except KeyboardInterrupt as error:
        _fail(error, "Interrupted.", 1)


def _drop_unwritable_output() -> bool:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False


for _name, _module in {
    "train": train,
    "score": score,
    "merge-adapters": merge,
    "inspect": inspect,
    "evaluate": evaluate,
    "review": review,
    "label": label,
    "plan": plan,
    "doctor": doctor,
    "import": importing,
    "serve": serve,
}.items():
    app.command(_name, cls=_Command)(_running()(_module.command))


def main() -> None:
    # The libraries make a million objects that all stay. Walking them, while they load and again at the exit,
    # took a quarter of a short command.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets UTF-8 in any locale. A terminal gets escapes for what it cannot show.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    # We expand globs ourselves. On Windows typer would expand even a quoted one, into stray arguments.
    app(prog_name="lora-rm", windows_expand_args=False)
