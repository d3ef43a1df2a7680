/* A GGUF file for llama-bench, with random weights in the shapes and types of Qwen3-30B-A3B's
 * Q4_K_M or gpt-oss-20b's MXFP4. The vocabulary shrinks with the depth, to keep its share.
 * Usage: model qwen3moe|gpt-oss LAYERS FILE */
#include <gguf.h>

#include "../../tests/llama/graph.h"

static struct gguf_context *file;
static struct ggml_context *tensors;
static const char *architecture;

static const char *key(const char *name) {
    static char text[96];
    snprintf(text, sizeof text, "%s.%s", architecture, name);
    return text;
}

static void add(int layer, const char *name, enum ggml_type type, int64_t inputs, int64_t outputs,
                int64_t experts) {
    node *n = ggml_new_tensor_3d(tensors, type, inputs, outputs, experts);
    gguf_add_tensor(file, layer < 0 ? ggml_set_name(n, name)
                                    : ggml_format_name(n, "blk.%d.%s", layer, name));
}

static void add_floats(int layer, const char *name, int64_t columns, int64_t rows) {
    add(layer, name, GGML_TYPE_F32, columns, rows, 1);
}

/* The embeddings outweigh what the layers add, so that tokens spread over the experts. */
static void write_values(FILE *out, const node *n, uint64_t *state) {
    const bool is_large = strstr(n->name, "norm") || strstr(n->name, "embd");
    char *rows = NULL;
    if (strstr(n->name, "gate_inp.weight")) {
        rows = (char *)random_floats(state, ggml_nelements(n), 0.02f);
    } else {
        rows = random_rows(state, n, is_large ? 1 : 0.01f);
    }
    static const char PADDING[GGUF_DEFAULT_ALIGNMENT];
    fwrite(rows, 1, ggml_nbytes(n), out);
    fwrite(PADDING, 1, GGML_PAD(ggml_nbytes(n), sizeof PADDING) - ggml_nbytes(n), out);
    free(rows);
}

int main(int count, char **arguments) {
    architecture = count == 4 ? arguments[1] : "";
    const bool is_qwen = !strcmp(architecture, "qwen3moe");
    const int layers = count == 4 ? (int)strtol(arguments[2], NULL, 10) : 0;
    if ((!is_qwen && strcmp(architecture, "gpt-oss") != 0) || layers < 1 || layers > 48)
        return fprintf(stderr, "usage: model qwen3moe|gpt-oss LAYERS FILE\n"), 2;
    const int hidden = is_qwen ? 2048 : 2880, width = is_qwen ? 768 : 2880,
              experts = is_qwen ? 128 : 32, head = is_qwen ? 128 : 64, heads = 4096 / head,
              words = layers * (is_qwen ? 3168 : 8384);
    file = gguf_init_empty(), tensors = new_context();
    gguf_set_val_str(file, "general.architecture", architecture);
    gguf_set_val_str(file, "tokenizer.ggml.model", "no_vocab");
    gguf_set_val_f32(file, key("attention.layer_norm_rms_epsilon"), 1e-6f);
    const struct {
        const char *name;
        int value;
    } sizes[] = {{"vocab_size", words},           {"context_length", 32768},
                 {"block_count", layers},         {"embedding_length", hidden},
                 {"feed_forward_length", width},  {"expert_feed_forward_length", width},
                 {"expert_count", experts},       {"expert_used_count", is_qwen ? 8 : 4},
                 {"attention.head_count", heads}, {"attention.head_count_kv", heads / 8},
                 {"attention.key_length", head},  {"attention.value_length", head}};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        gguf_set_val_u32(file, key(sizes[i].name), sizes[i].value);
    if (!is_qwen) gguf_set_val_u32(file, key("attention.sliding_window"), 128);

    const enum ggml_type dense = is_qwen ? GGML_TYPE_Q4_K : GGML_TYPE_Q8_0,
                         finer = is_qwen ? GGML_TYPE_Q6_K : GGML_TYPE_Q8_0,
                         sparse = is_qwen ? GGML_TYPE_Q4_K : GGML_TYPE_MXFP4;
    add(-1, "token_embd.weight", dense, hidden, words, 1);
    add(-1, "output.weight", finer, hidden, words, 1);
    add_floats(-1, "output_norm.weight", hidden, 1);
    for (int i = 0; i < layers; i++) {
        add_floats(i, "attn_norm.weight", hidden, 1);
        add(i, "attn_q.weight", dense, hidden, 4096, 1);
        add(i, "attn_k.weight", dense, hidden, 512, 1);
        add(i, "attn_v.weight", i % 2 ? finer : dense, hidden, 512, 1);
        add(i, "attn_output.weight", dense, 4096, hidden, 1);
        add_floats(i, is_qwen ? "ffn_norm.weight" : "post_attention_norm.weight", hidden, 1);
        add_floats(i, "ffn_gate_inp.weight", hidden, experts);
        add(i, "ffn_gate_exps.weight", sparse, hidden, width, experts);
        add(i, "ffn_up_exps.weight", sparse, hidden, width, experts);
        add(i, "ffn_down_exps.weight", is_qwen && i % 2 ? finer : sparse, width, hidden, experts);
        if (is_qwen) {
            add_floats(i, "attn_q_norm.weight", head, 1);
            add_floats(i, "attn_k_norm.weight", head, 1);
            continue;
        }
        add_floats(i, "attn_sinks.weight", heads, 1);
        add_floats(i, "attn_q.bias", 4096, 1);
        add_floats(i, "attn_k.bias", 512, 1);
        add_floats(i, "attn_v.bias", 512, 1);
        add_floats(i, "attn_output.bias", hidden, 1);
        add_floats(i, "ffn_gate_inp.bias", experts, 1);
        add_floats(i, "ffn_gate_exps.bias", width, experts);
        add_floats(i, "ffn_up_exps.bias", width, experts);
        add_floats(i, "ffn_down_exps.bias", hidden, experts);
    }

    FILE *out = fopen(arguments[3], "wbx");
    if (!out) return perror(arguments[3]), 1;
    char *header = malloc(gguf_get_meta_size(file));
    gguf_get_meta_data(file, header);
    fwrite(header, 1, gguf_get_meta_size(file), out);
    free(header);
    uint64_t state = 1;
    for (node *n = ggml_get_first_tensor(tensors); n; n = ggml_get_next_tensor(tensors, n))
        write_values(out, n, &state);
    if (ferror(out) | fclose(out)) return perror(arguments[3]), 1;
    return 0;
}
