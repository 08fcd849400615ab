#!/usr/bin/env bash
# DeepSeek-V3 671B, on 128 nodes of 8 devices or 64 of 16. See launch.sh for the variables.
# Its tuned layout needs Megatron 0.21. With an older release, set PLAIN=1.
MODEL=(
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
  --multi-latent-attention --qk-layernorm --q-lora-rank 1536 --kv-lora-rank 512
  --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128
  --rotary-base 10000 --norm-epsilon 1e-6 --max-position-embeddings 4096 --padded-vocab-size 129280
  --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --first-k-dense-replace 3
  --n-shared-experts 1 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
  --moe-router-num-groups 8 --moe-router-group-topk 4
  --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
  --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.0001 --mtp-num-layers 1
)
TUNED=(
  --pipeline-model-parallel-size 16 --pipeline-model-parallel-layout "E(tt|)*30t|mL"
  --expert-model-parallel-size 64 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
  --moe-fb-overlap --mtp-mem-efficient-logits
)
LAYOUT=(
  --pipeline-model-parallel-size 16 --num-layer-list 4,4,4,4,4,4,4,4,4,4,4,4,4,4,4,1
  --expert-model-parallel-size 64 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)
source "$(dirname "$0")/launch.sh"
