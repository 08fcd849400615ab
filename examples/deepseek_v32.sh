#!/usr/bin/env bash
# DeepSeek-V3.2 at 32K tokens, on 128 nodes of 8 devices. See launch.sh for the variables.
# It needs Megatron 0.19.
MODEL=(
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
  --multi-latent-attention --qk-layernorm --q-lora-rank 1536 --kv-lora-rank 512
  --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128
  --experimental-attention-variant dsa --dsa-indexer-n-heads 64 --dsa-indexer-head-dim 128
  --dsa-indexer-topk 2048 --dsa-indexer-loss-coeff 0.01 --dsa-indexer-use-sparse-loss
  --rope-scaling-type yarn --rope-scaling-factor 40 --rope-scaling-mscale-all-dim 1
  --rope-scaling-original-max-position-embeddings 4096 --max-position-embeddings 163840
  --rotary-base 10000 --norm-epsilon 1e-6 --padded-vocab-size 129280
  --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --first-k-dense-replace 3
  --n-shared-experts 1 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
  --moe-router-num-groups 8 --moe-router-group-topk 4
  --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
  --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.0001
  --mtp-num-layers 1 --mtp-mem-efficient-logits
  --seq-length 32768 --global-batch-size $((4 * ${NNODES:-1}))
)
LAYOUT=(
  --tensor-model-parallel-size 8 --sequence-parallel --expert-tensor-parallel-size 1
  --pipeline-model-parallel-size 8 --num-layer-list 8,8,8,8,8,8,8,5
  --expert-model-parallel-size 64 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
TUNED=("${LAYOUT[@]}")
source "$(dirname "$0")/launch.sh"
