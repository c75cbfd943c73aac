#!/usr/bin/env bash
# Train a 4-bit reward model on 60 built-in comparisons, merge it, and score two answers.
set -euo pipefail
EXTRAS=""
source "$(dirname "$0")/environment.sh"

run="${1:-runs/quickstart-$(date +%Y%m%d-%H%M%S)}"
lora-rm train --model HuggingFaceTB/SmolLM2-135M-Instruct --data builtin:demo --output "$run" data.max_rows=60
lora-rm merge-adapters "$run" --output "$run/merged"
lora-rm score "$run/merged" --prompt "How do I keep basil alive?" \
    --response "Give it sun, and water it when the soil is dry." \
    --response "What a wonderful question! You must be a gifted gardener."
echo "The run, with report.html and the merged model, is in $run" >&2
