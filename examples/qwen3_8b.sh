#!/usr/bin/env bash
# Qwen3 8B, on one node of 8 devices or on more. See launch.sh for the variables.
MODEL=(
  --num-layers 36 --hidden-size 4096 --ffn-hidden-size 12288 --num-attention-heads 32
  --group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm
  --rotary-base 1000000 --norm-epsilon 1e-6 --max-position-embeddings 40960 --padded-vocab-size 151936
)
TUNED=(--pipeline-model-parallel-size 2 --num-layer-list 20,16 --swap-optimizer)
LAYOUT=(--tensor-model-parallel-size 2 --sequence-parallel)
source "$(dirname "$0")/launch.sh"
