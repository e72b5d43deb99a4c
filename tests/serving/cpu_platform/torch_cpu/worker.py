"""vLLM's CPU worker, and those of its C++ operators that greedy decoding needs."""

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker import cpu_worker

Worker = cpu_worker.CPUWorker
cpu_worker.get_worker_memory_nodes = lambda assigned: [0]  # vLLM wants a NUMA node for each.
torch.ops._C.init_cpu_memory_env = lambda nodes: None


def stand_in(function):
    assert hasattr(_cpu_ops, function.__name__), function.__name__
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Each request's place in the batch, its index in the tables, and the bounds of its tokens."""
    return [(i, r, int(starts[i]), int(starts[i + 1])) for i, r in enumerate(requests.tolist())]


@stand_in
def gather_block_table_cpu(table, out, requests, block_counts, rows):
    for i, r in enumerate(requests.tolist()):
        out[i, : block_counts[r]] = table[r, : block_counts[r]]


@stand_in
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(requests, starts) if enabled else ():
        slots[a:b] = table[r, positions[a:b] // size] * size + positions[a:b] % size


@stand_in
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prefill, done):
    for _, r, a, b in spans(requests, starts):
        if done[r] < prefill[r]:
            ids[a:b] = tokens[r, done[r] : done[r] + b - a]


@stand_in
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for i, r, a, b in spans(requests, starts):
        lengths[i], positions[a:b] = done[r] + b - a, done[r] + torch.arange(b - a)


@stand_in
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prefill, *_):
    for i, r, _, b in spans(requests, starts):
        if lengths[i] > prefill[r]:
            ids[b - 1] = last[r].item()
    return starts[1 : len(requests) + 1].long() - 1


@stand_in
def post_update_cpu(requests, done, last, bins, sampled, count, rejected, starts, tokens, total):
    if starts is None:  # An earlier stage of a pipeline, which has counted its tokens already.
        starts = [0] * (len(requests) + 1)
    for i, r, a, b in spans(requests, starts):
        if r >= 0:
            if count[i]:
                last[r] = tokens[r, total[r]] = int(sampled[i, 0])
                total[r] += 1
            done[r] += b - a - rejected[i]


@stand_in
def gumbel_sample_cpu(logits, requests, temperature, *_):
    assert not temperature[requests].any(), "this platform only decodes greedily"
    return logits.argmax(-1)


@stand_in
def get_prompt_logprobs_token_ids_cpu(count, starts, requests, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, r, a, b in spans(requests, starts):
        out[a:b] = tokens[r, done[r] + 1 : done[r] + 1 + b - a]
    return out


@stand_in
def cpu_attn_get_scheduler_metadata(**_):
    return None


@stand_in
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    live = (slots >= 0).nonzero()[:, 0]
    block, place = slots[live] // key_cache.shape[2], slots[live] % key_cache.shape[2]
    key_cache[block, :, place], value_cache[block, :, place] = keys[live], values[live]


@stand_in
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, seq_lens, scale, **more):
    assert not more["softcap"]
    for i, n in enumerate(seq_lens.tolist()):
        a, b = more["query_start_loc"][i : i + 2].tolist()
        blocks = more["block_table"][i, : -(-n // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        if more["sliding_window"] > 0:
            mask = mask.triu(n - (b - a) - more["sliding_window"] + 1)
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k[None], v[None], mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@stand_in
def mla_decode_kvcache_cpu(out, query, cache, scale, table, lengths):
    for i, n in enumerate(lengths.tolist()):
        latents = cache[table[i, : -(-n // cache.shape[1])].long()].flatten(0, 1)[:n].float()
        out[i] = (scale * query[i].float() @ latents.T).softmax(-1) @ latents[:, : out.shape[-1]]


@stand_in
def causal_conv1d_weight_pack(weight):
    return weight


def static_scaled_fp8_quant(out, x, scale, group_shape):
    out.copy_((x.float() / scale).clamp(-448, 448))


def all_gatherv(self, tensors, dim, sizes):
    ranks = [None] * self.world_size
    torch.distributed.all_gather_object(ranks, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


torch.ops._C.static_scaled_fp8_quant = static_scaled_fp8_quant
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
