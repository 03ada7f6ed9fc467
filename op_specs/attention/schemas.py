"""The four attention ops as torch-npu 2.13.0 declares them, with our names for their outputs."""

from npu_sharding.library import declare

_QKV = "Tensor query, Tensor key, Tensor value"
_HEADS = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = (
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, float scale_value=1."
)
_WINDOW = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0"
)
_MODES = (
    "{0}[]? prefix=None, {1}? actual_seq_qlen=None, {1}? actual_seq_kvlen=None, int sparse_mode=0,"
    ' bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_LISTS, _TENSORS = _MODES.format("int", "int[]"), _MODES.format("SymInt", "Tensor")
_FORWARD = f"{_QKV}, {_HEADS}, {_MASKS}, float scale=1., {_WINDOW}"
_BACKWARD = f"{_QKV}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED}, {_WINDOW}"
_OUTPUTS = "y softmax_max softmax_sum softmax_in used_seed used_offset"
_FOUR = "Tensor, Tensor, Tensor, Tensor"

attention = declare(
    f"npu_fusion_attention({_FORWARD}, {_LISTS}, Tensor? dropout_mask=None, int seed=0,"
    f" int offset=0) -> ({_FOUR}, int, int, int)",
    f"{_OUTPUTS} numels",
)
attention_grad = declare(
    f"npu_fusion_attention_grad({_BACKWARD}, int seed=0, int offset=0, int numels=0, {_LISTS})"
    f" -> ({_FOUR}, Tensor)",
    "dq dk dv dpse dsink",
)
attention_v3 = declare(
    f"npu_fusion_attention_v3({_FORWARD}, {_TENSORS}) -> ({_FOUR}, Tensor, Tensor)", _OUTPUTS
)
attention_grad_v3 = declare(
    f"npu_fusion_attention_grad_v3({_BACKWARD}, Tensor? seed=None, Tensor? offset=None, {_TENSORS})"
    f" -> ({_FOUR}, Tensor)",
    "dq dk dv dpse dsink",
)
