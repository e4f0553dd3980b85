"""An ONNX graph builder, and symbolic tensors whose operators add nodes to it."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.utils.optional_imports import import_extra

_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 19, _ML_DOMAIN: 4}  # The first whose LabelEncoder supports float64 keys.
_IR_VERSION = 9
_ML_OPERATORS = "LabelEncoder", "TreeEnsembleRegressor"


def check_model_size(n_bytes: int) -> None:
    """Raise ValueError if `n_bytes` exceeds the size limit of a protobuf message."""
    if n_bytes >= 2**31:
        raise ValueError(
            f"The model is too large for ONNX: it needs at least {n_bytes:,} bytes, "
            "and the limit is 2 GiB."
        )


@dataclass(frozen=True, eq=False)
class OnnxTensor:
    """A tensor in a graph. A Python float operand becomes a float64, and an int an int64."""

    graph: "OnnxGraphBuilder"
    name: str

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "OnnxTensor":
        """Add an `operator` node whose first input is this tensor, and return its output."""
        return self.graph.add_node(operator, self, *operands, **attributes)

    def cast(self, dtype: Any) -> "OnnxTensor":
        return self.apply("Cast", to=self.graph.get_element_type(dtype))

    def where(self, if_true: Any, if_false: Any) -> "OnnxTensor":
        return self.apply("Where", if_true, if_false)

    def select_columns(self, index: int | list[int]) -> "OnnxTensor":
        """Return shape (n_rows,) for an integer `index`, or (n_rows, len(index)) for a list."""
        return self.apply("Gather", index, axis=1)

    def __add__(self, other: Any) -> "OnnxTensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "OnnxTensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "OnnxTensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "OnnxTensor":
        return self.apply("Div", other)

    def __floordiv__(self, other: Any) -> "OnnxTensor":
        return (self / other).apply("Floor")

    def __mod__(self, other: Any) -> "OnnxTensor":
        return self - self // other * other


class OnnxGraphBuilder:
    """Accumulates the inputs, nodes, initializers and outputs of an ONNX model."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._model = self._onnx.ModelProto(ir_version=_IR_VERSION, producer_name="briskboost")
        self._graph = self._model.graph
        self._graph.name = "briskboost"
        self._names, self._counter = {""}, itertools.count()

    def get_element_type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def make_tensor(self, array: Any, name: str | None = None) -> Any:
        array = np.asarray(array)
        array = array.astype(object) if array.dtype.kind == "U" else array
        return self._onnx.numpy_helper.from_array(array, name)

    def add_input(self, name: str, dtype: Any, *shape: int | str) -> OnnxTensor:
        """Declare an input of shape (n_rows, *shape).

        Underscores are appended to a `name` that is in use, so declare the inputs first.
        """
        return OnnxTensor(self, self._declare_value(self._graph.input, name, dtype, shape))

    def add_output(self, name: str, value: OnnxTensor, dtype: Any, *shape: int) -> None:
        """Declare `value` as an output of shape (n_rows, *shape)."""
        name = self._declare_value(self._graph.output, name, dtype, shape)
        self._graph.node.add(op_type="Identity", input=[value.name], output=[name])

    def add_node(
        self, operator: str, *inputs: Any, name: str = "", **attributes: Any
    ) -> OnnxTensor:
        """Add a node and return its first output. Inputs that are not tensors become constants."""
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else ""
        node = self._graph.node.add(op_type=operator, domain=domain)
        node.input.extend(self._to_tensor(operand).name for operand in inputs)
        node.output.extend(self._generate_name() for _ in range(2 if operator == "TopK" else 1))
        node.name = f"{node.output[0]} {name or operator}"
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):  # onnx.helper would check the items one by one.
                field = "ints" if value.dtype.kind in "iub" else "strings"
                attribute_type = getattr(self._onnx.AttributeProto, field.upper())
                attribute = node.attribute.add(name=key, type=attribute_type)
                getattr(attribute, field).extend(value.tolist())
            else:
                node.attribute.append(self._onnx.helper.make_attribute(key, value))
        return OnnxTensor(self, node.output[0])

    def concatenate_columns(self, blocks: list[OnnxTensor]) -> OnnxTensor:
        return self.add_node("Concat", *blocks, axis=1)

    def to_bytes(self) -> bytes:
        for domain, version in _OPSETS.items():
            self._model.opset_import.add(domain=domain, version=version)
        messages = *self._graph.node, *self._graph.initializer
        check_model_size(sum(message.ByteSize() for message in messages))
        return self._model.SerializeToString()

    def _to_tensor(self, operand: Any) -> OnnxTensor:
        if isinstance(operand, OnnxTensor):
            return operand
        self._graph.initializer.append(self.make_tensor(operand, name := self._generate_name()))
        return OnnxTensor(self, name)

    def _declare_value(
        self, value_infos: Any, name: str, dtype: Any, shape: tuple[int | str, ...]
    ) -> str:
        name = self._reserve_name(name)
        make_value_info = self._onnx.helper.make_tensor_value_info
        value_infos.append(make_value_info(name, self.get_element_type(dtype), ["rows", *shape]))
        return name

    def _generate_name(self) -> str:
        return self._reserve_name(f"/{next(self._counter)}")

    def _reserve_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
