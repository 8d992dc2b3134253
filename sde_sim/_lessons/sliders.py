"""The one kind of control. Its stops are listed, so that an exercise can name one and a student can reach it."""

from collections.abc import Iterable, Mapping

from ipywidgets import SelectionSlider


def slider(label: str, stops: Iterable[float] | Mapping[str, object], *, start: object) -> SelectionSlider:
    """`stops` are numbers, or names with the value that each stands for."""
    named = stops if isinstance(stops, Mapping) else {f"{stop:,g}": stop for stop in stops}
    return SelectionSlider(description=label, options=list(named.items()), value=start, continuous_update=False)
