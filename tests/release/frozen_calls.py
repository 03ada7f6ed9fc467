"""Calls of every released op, as `npu-sharding explain` takes them, and seeded placements."""

import itertools
import random


def _attention():
    for layout, key_heads in itertools.product(["BSH", "SBH", "BSND", "BNSD", "TND"], [12, 4, 1]):

        def shape(length, heads, layout=layout):
            sizes = {"B": 4, "S": length, "T": length, "N": heads, "D": 8, "H": heads * 8}
            return ",".join(str(sizes[letter]) for letter in layout)

        q, k = shape(16, 12), shape(24, key_heads)
        call = f"query={q} key={k} value={k} head_num=12 input_layout={layout}"
        extras, rows = ["", "sink=12 atten_mask=4,1,16,24:bool pse=1,12,16,24"], "4,12,16,8"
        if layout == "TND":
            call += " actual_seq_qlen=[5,16] actual_seq_kvlen=[9,24]"
            extras, rows = ["", "softmax_layout=TND sink=12 atten_mask=11,15:bool"], "16,12,8"
        saved = f"dy={q} attention_in={q} softmax_max={rows} softmax_sum={rows}"
        for extra in extras:
            yield f"npu_fusion_attention {call} {extra}"
            yield f"npu_fusion_attention_grad {call} {extra} {saved}"


def _cross_entropy():
    for reduction, extra in itertools.product(["mean", "sum", "none"], ["", "weight=50"]):
        rest = f"target=16:int64 reduction={reduction} {extra}"
        rest += " label_smoothing=0.1" * bool(extra)
        yield f"npu_cross_entropy_loss input=16,50 {rest}"
        loss = 16 if reduction == "none" else 1
        yield f"npu_cross_entropy_loss_backward grad_loss={loss} log_prob=16,50 {rest}"


def _moe():
    for ids, slots in (("16,2", 32), ("16", 16)):
        rest = f"tokens=16,24 indices={ids}:int32"
        yield f"npu_moe_token_permute {rest}"
        yield f"npu_moe_token_permute {rest} num_out_tokens=10"
        grad = f"grad_permuted_tokens={slots},24 sorted_indices={slots}:int32"
        yield f"npu_moe_token_permute_grad {rest} {grad}"
        sizes = f"tokens_size_0=16 tokens_dtype=fp32 num_topK={slots // 16}"
        yield f"npu_moe_token_permute_grad_v2 {grad} {sizes}"
    extras = ["", "probs=16,2", "probs=16,2 restore_shape=[16,24]", "restore_shape=[1]"]
    for rows, extra in itertools.product([32, 20, 40], extras):
        rest = f"permuted_tokens={rows},24 sorted_indices=32:int32 {extra}"
        yield f"npu_moe_token_unpermute {rest}"
        yield f"_npu_moe_token_unpermute {rest}"
        rest += f" grad_unpermuted_tokens={16 if 'probs' in extra else 32},24"
        yield f"npu_moe_token_unpermute_grad {rest}"
        sizes = f"permuted_tokens_size_0={rows} permuted_tokens_dtype=fp32"
        yield f"npu_moe_token_unpermute_grad_v2 {rest} {sizes}"


def _grouped_matmul():
    op = "npu_grouped_matmul split_item=2 group_list=2:int64"
    two = "weight=16,24 weight=16,24"
    for weight, bias in (("weight=2,16,24", "bias=2,24"), (two, "bias=24 bias=24")):
        for x, extra in itertools.product(["x=20,16", "x=16,16 x=20,16"], ["", bias]):
            yield f"{op} group_type=0 {x} {weight} {extra}"
    yield f"{op} group_type=2 x=20,16 weight=16,24"
    for extra in ("", "bias=24 bias=24"):
        yield f"npu_grouped_matmul.List split_item=3 group_list=[8,20] x=20,16 {two} {extra}"


def _others():
    for x, gamma, rstd in (("16,18,32", "32", "16,18,1"), ("16,18,32", "18,32", "16,1,1")):
        yield f"npu_rms_norm input={x} gamma={gamma}"
        yield f"npu_gemma_rms_norm input={x}:bf16 gamma={gamma}:bf16"
        yield f"npu_add_rms_norm x1={x} x2={x} gamma={gamma}"
        yield f"npu_rms_norm_backward dy={x} input={x} gamma={gamma} rstd={rstd}"
    tables = {"4,16,6,16": ["1,16,1,16", "4,16,1,16", "1,1,6,16"], "16,6,16": ["16,1,16"]}
    for x, mode in itertools.product(tables, ["half", "interleave"]):
        for table in tables[x]:
            rest = f"input={x} r1={table} r2={table} rotary_mode='{mode}'"
            yield f"npu_rotary_mul {rest}"
            yield f"npu_rotary_mul_backward grad={x} {rest}"
    yield "npu_rotary_mul input=16,6,16 r1=16,1,16 r2=16,1,16 rotate=16,16"
    yield "npu_rotary_mul input=2,8,7,16 r1=1,1,7,16 r2=1,1,7,16"
    for dim, y in ((-1, "16,18,16"), (1, "16,9,32"), (0, "8,18,32")):
        yield f"npu_swiglu input=16,18,32 dim={dim}"
        yield f"npu_swiglu_backward grad_output={y} input=16,18,32 dim={dim}"
    for source, target in (("fp32", "bf16"), ("fp32", "int32"), ("int64", "fp16")):
        for op in ("npu_dtype_cast", "_npu_dtype_cast"):
            yield f"{op} input=16,18:{source} dtype={target}"
            yield f"{op}_backward grad=16,18:{source} dtype={target}"


def _second_release():
    q, k = "4,16,12,8", "4,24,4,8"
    call = f"query={q} key={k} value={k} head_num=12 input_layout=BSND"
    saved = f"dy={q} attention_in={q} softmax_max=4,12,16,8 softmax_sum=4,12,16,8"
    for extra in ("", "atten_mask=2048,2048:bool sparse_mode=3"):
        yield f"npu_fusion_attention_v3 {call} {extra}"
        yield f"npu_fusion_attention_grad_v3 {call} {extra} {saved}"
    for op in ("fast_gelu", "npu_fast_gelu", "npu_gelu"):
        yield f"{op} input=16,18"
    yield "npu_fast_gelu_backward grad=16,18 input=16,18"
    yield "npu_gelu_backward grad_output=16,18 input=16,18"
    yield "npu_geglu input=16,18,32"
    yield "npu_geglu_grad grad_output=16,18,16 input=16,18,32 gelu=16,18,16"
    scores, mask = "4,6,128,64", "mask=4,1,128,64:bool"
    yield f"npu_scaled_masked_softmax x={scores} {mask}"
    flags = "scale=1 fixed_triu_mask=False"
    yield f"npu_scaled_masked_softmax_backward y_grad={scores} y={scores} {mask} {flags}"
    yield "npu_dtype_cast_ input=16,18 src=16,18:bf16"
    yield "npu_grouped_matmul_add_ input=2,16,24 x=20,16 weight=20,24 group_list=2:int64"
    yield "add terms=16,18 terms=16,18 constant=0"
    by_map, indices = "routing_map=16,4:bool", "sorted_indices=32:int32"
    permute, unpermute = (f"npu_moe_token_{un}permute_with_routing_map" for un in ("", "un"))
    yield f"{permute} tokens=16,24 {by_map} probs=16,4 num_out_tokens=32"
    sizes = "experts_num=4 tokens_num=16 drop_and_pad=False"
    yield f"{permute}_grad permuted_token_out_grad=32,24 probs_grad=32 {indices} {by_map} {sizes}"
    rest = f"permuted_tokens=32,24 restore_shape=[16,24] probs=16,4 {by_map} drop_and_pad=False"
    yield f"{unpermute} {indices} {rest}"
    yield f"_{unpermute} {indices} {rest}"
    order = "out_index=32:int32 permuted_token_id=32:int32"
    yield f"{unpermute}_grad unpermuted_tokens_grad=16,24 {order} {rest}"


CALLS = [
    " ".join(call.split())
    for family in (
        _attention,
        _cross_entropy,
        _moe,
        _grouped_matmul,
        _others,
        _second_release,
    )
    for call in family()
]
MESHES = [(2,), (4,), (4,), (3,), (2, 2), (2, 2)]


def placed(call):
    """Yield a mesh, and the call's words with placements, for each of `MESHES`."""
    rng = random.Random(call)
    for mesh in MESHES:
        words = []
        for word in call.split()[1:]:
            name, _, value = word.partition("=")
            if value[0].isdigit() and name not in _SCALARS:
                shape, _, dtype = value.partition(":")
                choices = ["R", *(f"S{d}" for d, n in enumerate(shape.split(",")) if n != "1")]
                choices += ["P"] * (dtype in ("", "fp32", "bf16"))
                if name == "input" and call.split()[0].endswith("_"):  # it is never moved
                    choices = ["R", "S1"]
                word += ":" + ",".join(choices[int(rng.random() * len(choices))] for _ in mesh)
            words.append(word)
        yield mesh, words
    if "input_layout" in call:
        yield from _by_sequence(call)


def _by_sequence(call):
    """Context parallelism, which seeded placements seldom hit: all activations cut alike."""
    layout = call.partition("input_layout=")[2].split()[0]
    axis = layout.replace("T", "S").index("S")
    for mesh in [(2,), (8,), (2, 2)]:
        placements = ":" + ",".join([f"S{axis}"] * len(mesh))
        cut = ("query=", "key=", "value=", "dy=", "attention_in=")
        yield mesh, [w + placements if w.startswith(cut) else w for w in call.split()[1:]]


_SCALARS = """head_num label_smoothing num_out_tokens tokens_size_0 num_topK permuted_tokens_size_0
    split_item group_type dim sparse_mode scale constant experts_num tokens_num""".split()  # noqa: SIM905
