"""The names by which `--hccl-group-buffer` knows Megatron's process groups."""

from collections.abc import Mapping

from megatron_npu.settings.options.sections import suggestion

GROUPS = (
    *("tp", "pp", "cp", "hcp", "dp", "dp_cp", "mp", "embd", "pos_embd"),
    *("tp_cp", "tp_dp", "tp_dp_cp", "ep", "ep_tp", "ep_dp", "tp_ep_mp", "tp_ep_pp"),
    *("intra_dp_cp", "inter_dp_cp", "intra_ep_dp", "inter_ep_dp", "intra_dist_opt_instance"),
)
# From 0.19 Megatron has these in the place of two of those.
NEWER_NAMES = {"tp_ep_gtp_remat_pp": "tp_ep_pp", "ep_gtp_remat_dp": "ep_dp"}
_MINDSPEEDS_NAMES = {
    "exp": "ep",
    "tp_exp": "tp_ep_mp",
    "mp_exp": "tp_ep_pp",
    "dp_modulo_exp": "ep_dp",
    "cp_ulysses": "hcp",
    "cp_ring": "hcp",
}
# Groups that only MindSpeed's own features make, so that here they take no memory at all.
ONLY_IN_MINDSPEED = (
    *("pp_new_stream", "cp2", "cp_ring_intra", "cp_ring_intra_overlap"),
    *("nd1_dim1", "nd1_dim2", "nd2_dim1", "nd2_dim2", "ag_x_sd_rcv_overlap", "ag_y_sd_rcv_overlap"),
)
_FORM = "groups with their sizes in MB, such as dp_cp:100;tp:300"
_LARGEST = 2**16


def buffer_sizes(value: object) -> dict[str, int]:
    """Parse `group:MB;group:MB`, or a mapping of that, into sizes by Megatron's names."""
    if isinstance(value, str):
        entries = filter(None, value.replace(",", ";").replace(" ", "").split(";"))
        pairs = [entry.partition(":")[::2] for entry in entries]
    elif isinstance(value, Mapping):
        pairs = [(str(name), str(size)) for name, size in value.items()]
    else:
        raise ValueError(_FORM)
    known = [*GROUPS, *_MINDSPEEDS_NAMES, *ONLY_IN_MINDSPEED]
    sizes: dict[str, int] = {}
    for name, size in pairs:
        if not (
            size.isascii() and size.isdecimal() and len(size) < 9 and 0 < int(size) <= _LARGEST
        ):
            raise ValueError(f"{_FORM}, each from 1 to {_LARGEST}")
        if name not in known:
            raise ValueError(f"{_FORM} (there is no group {name}. {suggestion(name, known)})")
        name = _MINDSPEEDS_NAMES.get(name, name)
        sizes[name] = max(int(size), sizes.get(name, 0))  # two of MindSpeed's may be one here
    return sizes
