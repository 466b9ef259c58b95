// Choosing each token's experts, and putting their outputs together.
#include "items.cuh"
#include "numbers.cuh"

// A thread takes a token's `top_k` best experts by probability plus bias, the lower one first on a
// tie. NaN ranks last, so that even then the choices are distinct and in range. `bias` may be null.
__global__ void choose_experts(const float* logits, const float* bias, Index tokens, Index experts,
                               Index top_k, int* chosen, float* weights) {
  const float infinity = __uint_as_float(0x7f800000u);
  FOR_EACH_ITEM(token, tokens) {
    const float* row = logits + token * experts;
    float largest = -infinity, total = 0;
    for (int e = 0; e < experts; ++e) largest = fmaxf(largest, row[e]);
    for (int e = 0; e < experts; ++e) total += expf(row[e] - largest);
    const auto probability = [=](int e) { return expf(row[e] - largest) / total; };

    float last_score = infinity;
    int last = -1;
    for (Index j = 0; j < top_k; ++j) {
      float best_score = -infinity;
      int best = -1;
      for (int e = 0; e < experts; ++e) {
        const float score = fmaxf(__fadd_rn(probability(e), bias ? bias[e] : 0.0f), -infinity);
        const bool is_left = score < last_score || (score == last_score && e > last);
        if (is_left && (best < 0 || score > best_score)) best_score = score, best = e;
      }
      chosen[token * top_k + j] = last = best;
      weights[token * top_k + j] = probability(best);
      last_score = best_score;
    }
  }
}

// `rows` is [tokens, top_k, shards]: where each shard of each chosen expert left its term.
template <typename T>
__global__ void combine_outputs(const T* outputs, const Index* rows, const float* weights,
                                Index tokens, Index top_k, Index shards, Index width,
                                bool normalise, float factor, T* y) {
  FOR_EACH_ITEM(i, tokens * width) {
    float sum = 0, total_weight = 0;
    for (Index choice = i / width * top_k, j = 0; j < top_k; ++j, ++choice) {
      float output = 0;
      for (Index shard = 0; shard < shards; ++shard) {
        output += float(outputs[rows[choice * shards + shard] * width + i % width]);
      }
      sum += weights[choice] * output;
      total_weight += weights[choice];
    }
    y[i] = T((normalise ? sum / total_weight : sum) * factor);
  }
}
