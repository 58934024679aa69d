"""Selecting the backend that a command was asked for, with each way that can fail told in one line."""

from typing import TYPE_CHECKING

from ..errors import UsageError

if TYPE_CHECKING:
    from portable_sampling import Backend, Ops


def select(device: str | None, backend: "str | Backend | None", verify: bool | None = None) -> "Ops":
    try:
        import portable_sampling as ps
    except Exception as error:  # torch imports vendor packages, and one without its toolkit stops it.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        hint = " torch_npu needs CANN: install it and source its set_env.sh." * ("torch_npu" in f"{error}{cause}")
        raise UsageError(f"torch cannot be imported: {error}{cause}{hint}") from None
    from ..probes.interpreter import labelled

    try:
        return labelled(ps.select(device, backend=backend, verify=verify))
    except (ps.BackendError, ValueError) as error:
        raise UsageError(str(error)) from None
