"""The quantisers, and the number formats that they share with the quantised matmuls.

None is linear, and none has a derivative. See docs/quantised.md.

    formats.py     fp8, fp4, hifloat8, int8, int4 and MX scales, to and from fp32
    blocks.py      the maths of blocks: their maxima, and the MX scales that follow from those
    groups.py      what `group_index` says, and which values of it are valid
    mx.py          the page of the MX quantisers: along one dim, along two, and in square tiles
    mx_grouped.py  the page of the MX quantiser whose blocks begin anew with each group of rows
    dynamic.py     the page of npu_dynamic_quant: a scale for each row, column or tensor
    tiles.py       the page of npu_dynamic_block_quant: an fp32 scale for each tile
    static.py      the page of npu_quantize, which is given its scales
"""
