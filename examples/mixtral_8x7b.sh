#!/usr/bin/env bash
# Mixtral 8x7B. Its state needs four nodes of 8 devices, or two of 16. See launch.sh for the variables.
MODEL=(
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
  --group-query-attention --num-query-groups 8 --rotary-base 1000000 --norm-epsilon 1e-5
  --max-position-embeddings 32768 --padded-vocab-size 32000
  --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 0.02
)
TUNED=(
  --pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2
  --expert-model-parallel-size 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --moe-fb-overlap --swap-optimizer
)
LAYOUT=(
  --pipeline-model-parallel-size 4 --expert-model-parallel-size 8
  --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
source "$(dirname "$0")/launch.sh"
