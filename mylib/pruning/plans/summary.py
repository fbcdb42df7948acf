"""The report of what pruning does to a model."""

import dataclasses
from typing import Any

from ..._core import table


@dataclasses.dataclass(frozen=True)
class Summary:
    """Sizes as (before, after), and the layers that stay whole. It prints as a table.

    Attributes:
        widths: the output channels of each layer, by name.
        parameters: the number of parameter elements.
        macs: multiply-accumulates of convolutions, matrix products, attention and recurrent layers,
            for one pass over the example inputs in eval mode.
        left_whole: the reason for each layer whose output channels cannot be cut.
        error: after a step with `calibration`, `compare`'s error against the model before it, on
            the quarter of the samples that nothing was fitted to. Otherwise None.
        agreement: likewise, the fraction of predictions whose top class is the same.
    """

    widths: dict[str, tuple[int, int]]
    parameters: tuple[int, int]
    macs: tuple[int, int]
    left_whole: dict[str, str]
    error: float | None = None
    agreement: float | None = None

    def _sizes(self) -> list[tuple[str, str, str]]:
        sizes = [*self.widths.items(), ("parameters", self.parameters), ("MACs", self.macs)]
        return [(name or "(model)", f"{old:,}", f"{new:,}") for name, (old, new) in sizes]

    def _accuracy(self) -> str:
        if self.agreement is None:  # From mylib 0.2.
            return f"Error {self.error:.3g}, on the calibration data"
        return f"Error {self.error:.3g} and agreement {self.agreement:.1%}, on held-out samples"

    def _repr_html_(self) -> str:
        rows = [(*row, self.left_whole.get(row[0], "")) for row in self._sizes()]
        if self.error is not None:
            rows.append((self._accuracy(), "", "", ""))
        return table.as_html(("layer", "before", "after", "left whole because"), rows)

    def __str__(self) -> str:
        rows = [("layer", "before", "after"), *self._sizes()]
        first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{name:<{first}}  {old:>{second}}  {new:>{third}}" for name, old, new in rows]
        if self.error is not None:
            lines += ["", self._accuracy()]
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_whole.items():
            by_reason.setdefault(reason, []).append(name or "(model)")
        if by_reason:
            lines += ["", "Left whole:"]
            lines += [f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(lines)


class PickledTuple:
    """Reads the pickles in which a summary was a named tuple."""

    def __new__(cls, *fields: Any) -> Summary:  # type: ignore[misc]
        return Summary(*fields)
