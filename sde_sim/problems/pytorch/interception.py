"""A look at each torch function that a model or its loss calls."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from .denominators import Denominator, Site, denominator_of, next_site
from .kernels import Rewrites

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class Interception(TorchFunctionMode):
    """It does four things, for one forward pass.

    - It passes stand-ins for the user's tensors, which a closure may hold directly.
    - It calls the `rewrites` in place of torch's functions.
    - If `widen`, it keeps all in float64, also where the code asks for less, as Hugging Face's losses do.
    - It notes the `denominators` of means.
    """

    def __init__(self, stand_ins: Mapping[int, object], rewrites: Rewrites, widen: bool) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self._rewrites = rewrites
        self._widen = widen
        self._widened: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.denominators: dict[Site, Denominator] = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        arguments = [self._argument(value) for value in args]
        keywords = {name: self._argument(value) for name, value in (kwargs or {}).items()}
        if self._widen and func in _NARROWING:
            func = torch.Tensor.double
        result = self._rewrites.get(func, func)(*arguments, **keywords)
        if not isinstance(result, torch.Tensor):
            return result
        if result.numel() == 1:
            denominator = denominator_of(func, arguments, keywords)
            if denominator is not None:
                self.denominators[next_site(self.denominators)] = denominator._replace(live=result.requires_grad)
        return result.double() if self._widen and result.dtype in _NARROW else result

    def _argument(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            if id(value) in self._stand_ins:
                return self._stand_ins[id(value)]
            if self._widen and value.dtype in _NARROW:
                # One copy for all its uses, as the code may write to it.
                if id(value) not in self._widened:
                    self._widened[id(value)] = value, value.double()
                return self._widened[id(value)][1]
        elif type(value) is list or type(value) is tuple:
            return type(value)(map(self._argument, value))
        elif self._widen and isinstance(value, torch.dtype) and value in _NARROW:
            return torch.float64
        return value
