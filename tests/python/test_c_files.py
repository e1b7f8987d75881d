"""Layers of a checkpoint through the C interface."""

import ctypes

import c_abi
import pytest
import torch
from packed_files import gptq, write_folder


def test_a_column_order_goes_only_to_those_who_know_of_it(tmp_path):
    torch.manual_seed(0)
    arrays, values = gptq(torch.randn(160, 384), desc_act=1)
    config = {"quantization_config": {"quant_method": "gptq"}}
    folder = write_folder(tmp_path, config, {f"w.{name}": array for name, array in arrays.items()})
    file, data = c_abi.Handle("file_open", str(folder)), c_abi.weight_data()
    with pytest.raises(c_abi.StatusError, match="has a column_order"):
        c_abi.call("file_weight", file, "w.weight", data)
    data = c_abi.growing(**dict(data._fields_[1:]), column_order=ctypes.c_void_p)()
    c_abi.call("file_weight", file, "w.weight", data)
    context, dense = c_abi.Handle("context_create", "ref", 1), torch.empty_like(values)
    c_abi.call("dequantize", context, c_abi.Handle("weight_prepare", context, data), dense)
    assert torch.equal(dense, values)
