# What the recipes share. A recipe sets MODEL, TUNED and LAYOUT, and then sources this file.
#
#   DATA=corpus_text_document TOKENIZER=folder RUN=checkpoints examples/llama3_8b.sh [FLAGS]
#
# For several nodes, which share DATA and RUN, run it on each with NNODES, NODE_RANK and MASTER_ADDR.
# FLAGS win over the recipe's. PLAIN=1 chooses the recipe's plain layout, and not its tuned one.
# With REHEARSE=1 the job is only rehearsed, and needs no files.
# REHEARSAL holds options for that, such as "--chip A3 --json".
set -euo pipefail

# TUNED rehearses fastest, but suits only this very job. LAYOUT leaves room for changes, so a run
# starts with it if FLAGS change the job's shape. A run then keeps its layout, which MARK records,
# since the optimizer's state does not move to another.
RESHAPING='(^| )--[a-z0-9-]*(layer|parallel|batch|seq-length|recompute|fsdp|lora|fp16|optimizer|availability|load)'
MARK=${RUN:-}/tuned_layout IS_NEW=1 IS_TUNED=1
if [[ ${RUN:-} && -e $RUN/latest_checkpointed_iteration.txt ]]; then
  IS_NEW=
  [[ -e $MARK ]] || IS_TUNED=
elif [[ $* =~ $RESHAPING ]]; then
  IS_TUNED=
fi
[[ ! ${PLAIN:-} ]] || IS_TUNED=
[[ ! $IS_TUNED ]] || LAYOUT=("${TUNED[@]}")

JOB=(
  --normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear
  --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
  --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
  --seq-length 4096 --micro-batch-size 1 --global-batch-size $((128 * ${NNODES:-1}))
  --train-iters 10000 --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01
  --adam-beta2 0.95 --weight-decay 0.1
  --eval-interval 1000 --eval-iters 10 --log-interval 10 --log-throughput
  "${MODEL[@]}" "${LAYOUT[@]}"
)

if [[ ${REHEARSE:-} ]]; then
  exec megatron-npu rehearse --devices $((${DEVICES_PER_NODE:-8} * ${NNODES:-1})) \
    --devices-per-node "${DEVICES_PER_NODE:-8}" ${REHEARSAL:-} -- "${JOB[@]}" "$@"
fi

if [[ $IS_NEW && $IS_TUNED && ${RUN:-} ]]; then
  mkdir -p "$RUN" && touch "$MARK"
elif [[ $IS_NEW && ${RUN:-} ]]; then
  rm -f "$MARK"
fi

exec ${TORCHRUN:-torchrun} \
  --nproc-per-node "${DEVICES_PER_NODE:-8}" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
  -m megatron_npu.pretrain_gpt "${JOB[@]}" \
  --tokenizer-type PretrainedFromHF --tokenizer-name-or-path "${TOKENIZER:?name a Hugging Face tokenizer}" \
  --data-path "${DATA:?name the output of megatron-npu preprocess}" --split 99,1,0 \
  --load "${RUN:?name a folder for checkpoints}" --save "$RUN" --save-interval 1000 \
  "$@"
