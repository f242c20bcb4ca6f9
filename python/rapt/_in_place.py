"""Torch operators that write in place, kept so under torch.compile.

A compiler turns each write into a new tensor, and later tries to undo that. For a view of a graph's input, Inductor
(torch 2.11 to 2.16) then copies the whole pool, or loses the view's offset. So such a write goes through that stage
undeclared, in a twin of the operator, and is declared again where Inductor schedules its buffers.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

_ops: Any = torch.ops.rapt
_DEFAULTS = {"bool": "=False", "SymInt": "=0", "float": "=0.0"}


@torch.library.custom_op("rapt::keep", mutates_args=())
def _keep(tensors: list[Tensor]) -> None:
    """Holds these results in the graph, before this point."""


@torch.library.custom_op("rapt::snapshot", mutates_args=())
def _snapshot(x: Tensor) -> Tensor:
    """A copy that the compiler cannot drop."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


_keep.register_fake(lambda tensors: None)
_snapshot.register_fake(lambda x: x.new_empty_strided(x.shape, x.stride()))
torch.fx.node.has_side_effect(_ops.keep.default)


def _is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each use of a tensor's values so far, with the view that it reads."""
    for user in list(node.users):
        yield from _readers(user) if _is_view(user) else [(user, node)]


def _pin_readers(pool: Node) -> None:
    """What has read the pool must not be moved behind the write, nor be replaced by the pool itself."""
    graph = pool.graph
    for reader, view in list(_readers(pool)):
        results = [n for n in (reader, *reader.users) if isinstance(n.meta.get("val"), Tensor)]
        result, read = reader.meta.get("val"), view.meta["val"]
        if (
            isinstance(result, Tensor)
            and str(result.shape) == str(read.shape)
            and reader.target != _ops.snapshot.default
        ):
            with graph.inserting_before(reader):
                copy = graph.call_function(_ops.snapshot.default, (view,))
            copy.meta["val"] = torch.empty_strided(read.shape, read.stride(), dtype=read.dtype, device=read.device)
            reader.replace_input_with(view, copy)
        graph.call_function(_ops.keep.default, (results[:1] if results[:1] == [reader] else results,)).meta["val"] = (
            None
        )


def _refuse_copied_view(node: Node) -> None:
    """Inductor copies what is not contiguous before it changes the elements' size, and the write would be lost."""
    if node.target == torch.ops.aten.view.dtype:
        viewed = node.all_input_nodes[0].meta["val"]
        if viewed.itemsize != node.meta["val"].itemsize and not viewed.is_contiguous():
            raise NotImplementedError(
                f"a written tensor is a slice of {viewed.dtype} viewed as {node.meta['val'].dtype}, which "
                "torch.compile would copy: view the pool first and slice it then, or do both outside the function"
            )


def _may_hide(x: Any) -> bool:
    """Whether x is a view of an input, or an input that is a part of its pool."""
    if not isinstance(x, FunctionalTensor):
        return False
    torch._sync(x)
    inner, tracing = torch._from_functional_tensor(x.elem), get_proxy_mode()
    fills_pool = str(inner.untyped_storage().nbytes()) == str(inner.numel() * inner.element_size())
    if fills_pool and torch._is_functional_tensor_base(x.elem):
        return False
    if tracing is None:  # a first pass, which only asks what becomes of the inputs
        return True
    node: Any = get_proxy_slot(inner, tracing.tracer).proxy.node
    while _is_view(node):
        _refuse_copied_view(node)
        node = node.args[0]
    if node.op == "placeholder":
        _pin_readers(node)
    elif isinstance(offset := inner.storage_offset(), torch.SymInt):  # which Inductor would take for 0
        symbolic: Any = offset.node
        for size in symbolic.expr.free_symbols:
            symbolic.shape_env.evaluate_expr(size)
    return bool(node.op == "placeholder")


def _merged(arguments: Any) -> list[Any]:
    """From a twin's arguments to its operator's."""
    declared, places, *merged = arguments
    for place, x in zip(places, declared, strict=False):
        merged[place] = x
    return list(merged)


@functools.cache
def _teach_inductor(op: Any, twin: Any) -> None:
    from torch._inductor.lowering import fallback_handler, register_lowering

    call = fallback_handler(op, add_to_fallback_set=False)
    register_lowering(twin, type_promotion_kind=None)(lambda *arguments: call(*_merged(arguments)))
    register_lowering(_ops.keep.default, type_promotion_kind=None)(lambda tensors: None)


def _signature(types: dict[str, str]) -> str:
    """The optional parameters at the end have defaults, so that a call or a saved graph outlives new ones."""
    parameters, is_tail = list[str](), True
    for name, kind in reversed(types.items()):
        is_tail &= kind in _DEFAULTS or (kind.startswith("Tensor") and kind.endswith("?"))
        parameters.insert(0, f"{kind} {name}" + is_tail * _DEFAULTS.get(kind, "=None"))
    return ", ".join(parameters)


def define(library: Any, name: str, types: dict[str, str], implement: Callable[..., None]) -> None:
    tags = (torch.Tag.needs_fixed_stride_order,)
    library.define(f"{name}({_signature(types)}) -> ()", tags=tags)
    loose = ", ".join(f"{'Tensor?' if 'Tensor' in kind else kind} {n}" for n, kind in types.items())
    library.define(f"{name}_on_views(Tensor(a!)[] declared, int[] places, {loose}) -> ()", tags=tags)
    op, twin = getattr(_ops, name).default, getattr(_ops, f"{name}_on_views").default
    written = [i for i, kind in enumerate(types.values()) if "!" in kind]

    def functionalize(mode: Any, _: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        args = (*args, *(parameter.default_value for parameter in op._schema.arguments[len(args) :]))
        hidden = [i for i in written if _may_hide(args[i])]
        if not hidden:
            return mode.__torch_dispatch__(op, kinds, args, kwargs)
        places = [i for i in written if i not in hidden and args[i] is not None]
        declared, rest = [args[i] for i in places], [None if i in places else x for i, x in enumerate(args)]
        with mode:  # a call that seems to write nothing would be dropped
            declared = declared or [args[1].new_empty(1)]
        mode.__torch_dispatch__(twin, kinds, (declared, places, *rest), kwargs)
        return mode.__torch_dispatch__(_ops.keep.default, kinds, (declared,), {})

    library.impl(name, implement, "CompositeExplicitAutograd")
    library.impl(twin, lambda *arguments: implement(*_merged(arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *arguments: None, lib=library)
    torch.library.register_fake(twin, lambda *arguments: _teach_inductor(op, twin), lib=library)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize, lib=library)
