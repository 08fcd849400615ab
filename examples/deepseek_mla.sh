#!/usr/bin/env bash
# A 16B model in DeepSeek's style, on one node of 8 devices or on more. See launch.sh for the variables.
MODEL=(
  --num-layers 27 --hidden-size 2048 --ffn-hidden-size 10944 --num-attention-heads 16
  --multi-latent-attention --qk-layernorm --q-lora-rank 1536 --kv-lora-rank 512
  --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128
  --rotary-base 10000 --norm-epsilon 1e-6 --max-position-embeddings 4096 --padded-vocab-size 129280
  --num-experts 64 --moe-router-topk 6 --moe-ffn-hidden-size 1408 --first-k-dense-replace 1
  --n-shared-experts 2 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
  --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
  --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.0001
)
TUNED=(
  --expert-model-parallel-size 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --moe-fb-overlap --reuse-fp32-param
)
LAYOUT=(
  --expert-model-parallel-size 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
source "$(dirname "$0")/launch.sh"
