"""Copying a user's network, which may hold tensors that `deepcopy` refuses."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mcbm.runtime.errors import McbmError, brief

Net = TypeVar("Net", bound=nn.Module)


class _Detaching(TorchFunctionMode):
    """Copies a tensor that was computed, such as a pruned weight, without its history."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copied(net: Net, shared: dict[int, Any] | None = None) -> Net:
    """Return a deep copy. The objects in `shared`, by their ids, are not copied."""
    try:
        with _Detaching():
            return copy.deepcopy(net, shared)
    except TypeError as error:
        raise McbmError(
            f"The backbone cannot be copied: {brief(error)}. Remove that attribute, or give a "
            "function that builds the network, as --backbone package.module:factory."
        ) from error
