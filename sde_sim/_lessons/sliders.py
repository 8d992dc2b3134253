"""The one kind of control. Its stops are listed, so that an exercise can name one and a student can reach it."""

from collections.abc import Iterable, Mapping

from ipywidgets import SelectionSlider


def slider(label: str, stops: Iterable[float] | Mapping[str, object], *, start: object) -> SelectionSlider:
    """`stops` are numbers, or names with the value that each stands for."""
    named = stops if isinstance(stops, Mapping) else {f"{stop:,g}": stop for stop in stops}
    (opening,) = (name for name, value in named.items() if value == start)
    # Given only the value, a slider that opens at its first stop has no label.
    return SelectionSlider(
        description=label, options=list(named.items()), value=start, label=opening, continuous_update=False
    )
