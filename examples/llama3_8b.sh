#!/usr/bin/env bash
# Llama 3 8B, on one node of 8 devices or on more. See launch.sh for the variables.
MODEL=(
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
  --group-query-attention --num-query-groups 8 --rotary-base 500000 --norm-epsilon 1e-5
  --max-position-embeddings 8192 --padded-vocab-size 128256
)
TUNED=(--pipeline-model-parallel-size 2 --num-layer-list 17,15 --reuse-fp32-param)
LAYOUT=(--tensor-model-parallel-size 2 --sequence-parallel)
source "$(dirname "$0")/launch.sh"
