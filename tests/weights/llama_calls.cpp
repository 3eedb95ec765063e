// Two of llama.cpp's library calls as commands:
//   quantise IN OUT NAME TYPE COLUMNS EXPERTS ...   with an even importance matrix, which the smallest types require
//   logits MODEL OUT TOKEN ...                      writes float32 [tokens, vocabulary]
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

static int quantise(int count, char** words) {
  std::vector<llama_model_tensor_override> types;
  std::vector<llama_model_imatrix_data> importance;
  const std::vector<float> ones(1 << 16, 1);
  std::vector<std::string> patterns;
  patterns.reserve(count);
  auto settings = llama_model_quantize_default_params();
  for (int at = 4; at + 3 < count; at += 4) {
    const auto type = ggml_type(atoi(words[at + 1]));
    patterns.push_back(std::string("^") + words[at] + "$");
    types.push_back({patterns.back().c_str(), type});
    importance.push_back({words[at], ones.data(), size_t(atoi(words[at + 2]) * atoi(words[at + 3]))});
  }
  types.push_back({}), importance.push_back({});
  settings.ftype = LLAMA_FTYPE_MOSTLY_Q8_0, settings.tt_overrides = types.data(), settings.imatrix = importance.data();
  return llama_model_quantize(words[2], words[3], &settings);
}

static int logits(int count, char** words) {
  llama_model* model = llama_model_load_from_file(words[2], llama_model_default_params());
  auto settings = llama_context_default_params();
  settings.n_ctx = 256, settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32, settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
  llama_batch batch = llama_batch_init(count, 0, 1);
  for (int& at = batch.n_tokens; at < count - 4; ++at) {
    batch.token[at] = atoi(words[4 + at]), batch.pos[at] = at, batch.logits[at] = true;
    batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 0;
  }
  if (!context || llama_decode(context, batch)) return 1;
  FILE* out = fopen(words[3], "wb");
  fwrite(llama_get_logits(context), 4 * llama_vocab_n_tokens(llama_model_get_vocab(model)), batch.n_tokens, out);
  return fclose(out);
}

int main(int count, char** words) {
  llama_backend_init();
  return std::string(words[1]) == "quantise" ? quantise(count, words) : logits(count, words);
}
