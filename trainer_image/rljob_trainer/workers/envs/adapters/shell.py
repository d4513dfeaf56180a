"""Makes the tool with which a model runs shell commands in its sandbox."""

from collections.abc import Awaitable, Callable, Mapping

from rljob_trainer.workers.sandboxes.client import Connection

COMMAND_SECONDS = 120
SHOWN_CHARACTERS = 8000  # The model reads at most this much of a command's output: its start and its end.
# This command runs its next argument with bash or, in an image without bash, with sh.
SHELL = ("sh", "-c", 'exec "$(command -v bash || command -v sh)" -c "$0"')


def shell_tool(
    sandbox: Connection, variables: Mapping[str, str], folder: str | None
) -> Callable[[str], Awaitable[str]]:
    async def bash(command: str) -> str:
        """Runs a command in a new shell, and returns its output. Files and background processes are kept.

        Args:
            command: The command to run.
        """
        text = str(await sandbox.run([*SHELL, command], COMMAND_SECONDS, variables=variables, folder=folder))
        if len(text) <= SHOWN_CHARACTERS:
            return text
        half = SHOWN_CHARACTERS // 2
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out.]\n{text[-half:]}"

    return bash
