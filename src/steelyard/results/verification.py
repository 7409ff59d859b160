"""The result of `verify`."""

from dataclasses import field
from typing import ClassVar

from steelyard.results.result import BaseResult


class Verification(BaseResult):
    """Whether a fit's claims hold on some data. It is true in a condition if they do.

    Attributes
    ----------
    ok : bool
        Whether every claim that was checked holds.
    status : str
        The status that the fit claims.
    failures : list of str
        The reason for each claim that fails.
    unchecked : list of str
        The fields of the fit about which `ok` says nothing.

    Examples
    --------
    >>> import steelyard as sy
    >>> data = {"x": [0, 1, 2], "y": [1, 2, 2]}
    >>> verification = sy.verify(sy.fit(data, "y ~ x"), data)
    >>> verification.ok, "stderr" in verification.unchecked
    (True, True)
    """

    kind = "verification"
    _operations: ClassVar = {"describe": "steelyard.reporting.verification:describe_verification"}

    ok: bool
    status: str
    failures: list[str]
    unchecked: list[str] = field(default_factory=list)

    @property
    def answered(self) -> bool:
        return self.ok

    def __bool__(self) -> bool:
        return self.ok
