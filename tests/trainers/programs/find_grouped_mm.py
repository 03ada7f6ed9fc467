"""Mend a fault of torchtitan-npu 0.2.2.post2: its MXFP8 converter for experts converts nothing.

It looks for the function to replace in the package `torchtitan_npu.converter`, whose name is
`torchtitan_npu.converters`. On any device it logs that it has replaced 0 functions.
"""

from torchtitan_npu.converters.convert_utils import replace_functions
from torchtitan_npu.patches.quantization import quantize


def replace_in_converters(func_name, new_func, package):
    package = package.replace(".converter.", ".converters.")
    return replace_functions(func_name, new_func, package=package)


quantize.replace_functions = replace_in_converters
