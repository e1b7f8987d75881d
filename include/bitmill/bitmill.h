/* The C interface. Each function is the one of that name in the C++ headers beside this one, which say what it means.
 *
 * A function that can fail returns a status; `bitmill_last_error` then gives the message. Option structs grow at the
 * end: start from their _INIT, which sets `size` and the defaults, or pass NULL for all the defaults. Handles are safe
 * to use from several threads, may be freed in any order, and freeing NULL does nothing. */
#ifndef BITMILL_BITMILL_H
#define BITMILL_BITMILL_H

#include <stddef.h>
#include <stdint.h>

#define BITMILL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t bitmill_status;
enum {
  BITMILL_OK = 0,
  BITMILL_INVALID_ARGUMENT = 1,
  BITMILL_BAD_FILE = 2,
  BITMILL_UNSUPPORTED = 3,
  BITMILL_OUT_OF_MEMORY = 4,
  BITMILL_DEVICE_ERROR = 5,
  BITMILL_NETWORK_ERROR = 6,
  BITMILL_OTHER_ERROR = 7
};

/* Of this thread's last failure. It lasts until the next one. */
BITMILL_API const char* bitmill_last_error(void);
BITMILL_API const char* bitmill_version(void);
/* For the arrays and strings that are said to need it. */
BITMILL_API void bitmill_free(void* memory);

/* ---- Devices ---- */

typedef struct bitmill_context bitmill_context;

BITMILL_API bitmill_status bitmill_context_create(const char* device, int32_t threads, bitmill_context** context);
BITMILL_API bitmill_status bitmill_context_on_stream(const bitmill_context* context, void* stream,
                                                     bitmill_context** bound);
BITMILL_API void bitmill_context_free(bitmill_context* context);
/* Lasts as long as the handle. */
BITMILL_API const char* bitmill_context_device(const bitmill_context* context);

typedef struct bitmill_buffer bitmill_buffer;

BITMILL_API bitmill_status bitmill_buffer_create(const bitmill_context* context, int64_t bytes,
                                                 bitmill_buffer** buffer);
BITMILL_API void bitmill_buffer_free(bitmill_buffer* buffer);
BITMILL_API void* bitmill_buffer_data(const bitmill_buffer* buffer);

BITMILL_API bitmill_status bitmill_upload(const bitmill_context* context, void* to, const void* from, int64_t bytes);
BITMILL_API bitmill_status bitmill_download(const bitmill_context* context, void* to, const void* from, int64_t bytes);
BITMILL_API bitmill_status bitmill_synchronize(const bitmill_context* context);

/* ---- Weights ---- */

typedef struct bitmill_weight_data {
  size_t size;
  const char* format;
  int64_t experts, rows, cols;
  const void *codes, *scales, *biases;
  size_t codes_bytes, scales_bytes, biases_bytes;
  double tensor_scale;
  const int32_t* column_order; /* NULL, or `cols` numbers */
} bitmill_weight_data;
#define BITMILL_WEIGHT_DATA_INIT {sizeof(bitmill_weight_data), NULL, 1, 0, 0, NULL, NULL, NULL, 0, 0, 0, 1, NULL}

typedef struct bitmill_file bitmill_file;

BITMILL_API bitmill_status bitmill_file_open(const char* path, bitmill_file** file);
BITMILL_API void bitmill_file_free(bitmill_file* file);
/* The name of a tensor, or NULL past the last one. Lasts as long as the handle. */
BITMILL_API const char* bitmill_file_name(const bitmill_file* file, size_t index);
/* Fills in `data`, which starts from its _INIT, with pointers that last as long as the handle. */
BITMILL_API bitmill_status bitmill_file_weight(const bitmill_file* file, const char* name, bitmill_weight_data* data);

typedef struct bitmill_weight bitmill_weight;
enum { BITMILL_CONCATENATE = 0, BITMILL_GATE_UP = 1 };

BITMILL_API bitmill_status bitmill_weight_prepare(const bitmill_context* context, const bitmill_weight_data* data,
                                                  bitmill_weight** weight);
BITMILL_API bitmill_status bitmill_weight_prepare_joined(const bitmill_context* context,
                                                         const bitmill_weight_data* const* parts, size_t count,
                                                         int32_t join, bitmill_weight** weight);
BITMILL_API bitmill_status bitmill_weight_in_place(const bitmill_context* context, const bitmill_weight_data* data,
                                                   bitmill_weight** weight);
BITMILL_API bitmill_status bitmill_weight_expert(const bitmill_weight* stack, int64_t index, bitmill_weight** weight);
BITMILL_API void bitmill_weight_free(bitmill_weight* weight);
/* Writes the experts, rows and columns. */
BITMILL_API bitmill_status bitmill_weight_shape(const bitmill_weight* weight, int64_t shape[3]);

/* ---- Ops ---- */

enum { BITMILL_F32 = 0, BITMILL_F16 = 1, BITMILL_BF16 = 2, BITMILL_I32 = 3 };
enum {
  BITMILL_NO_ACTIVATION = 0,
  BITMILL_SILU = 1,
  BITMILL_GELU_ERF = 2,
  BITMILL_GELU_TANH = 3,
  BITMILL_SIGMOID = 4,
  BITMILL_TANH = 5,
  BITMILL_GELU_SIGMOID = 6,
  BITMILL_RELU = 7,
  BITMILL_RELU_SQUARED = 8,
  BITMILL_SOFTPLUS = 9
};

typedef struct bitmill_tensor {
  void* data; /* NULL: an optional operand is absent */
  int32_t dtype;
  int64_t rows, cols;
  int64_t stride; /* in elements; 0 is `cols` */
} bitmill_tensor;
#define BITMILL_NO_TENSOR {NULL, 0, 0, 0, 0}

typedef struct bitmill_matmul_options {
  size_t size;
  bitmill_tensor norm_weight, bias, expert_ids, expert_mix;
  double norm_eps;
  int32_t activation, accumulate;
} bitmill_matmul_options;
#define BITMILL_MATMUL_OPTIONS_INIT \
  {sizeof(bitmill_matmul_options),  \
   BITMILL_NO_TENSOR,               \
   BITMILL_NO_TENSOR,               \
   BITMILL_NO_TENSOR,               \
   BITMILL_NO_TENSOR,               \
   1e-5,                            \
   0,                               \
   0}

BITMILL_API bitmill_status bitmill_matmul(const bitmill_context* context, bitmill_tensor x, const bitmill_weight* w,
                                          bitmill_tensor y, const bitmill_matmul_options* options);

typedef struct bitmill_route_options {
  size_t size;
  int32_t sigmoid, renormalize;
} bitmill_route_options;
#define BITMILL_ROUTE_OPTIONS_INIT {sizeof(bitmill_route_options), 0, 1}

BITMILL_API bitmill_status bitmill_route(const bitmill_context* context, bitmill_tensor logits, bitmill_tensor ids,
                                         bitmill_tensor mix, const bitmill_route_options* options);
BITMILL_API bitmill_status bitmill_embed(const bitmill_context* context, const bitmill_weight* table,
                                         bitmill_tensor ids, bitmill_tensor y, float scale);
BITMILL_API bitmill_status bitmill_dequantize(const bitmill_context* context, const bitmill_weight* w,
                                              bitmill_tensor y);

typedef struct bitmill_elementwise_options {
  size_t size;
  bitmill_tensor times, plus;
  int32_t activation;
  float scale;
} bitmill_elementwise_options;
#define BITMILL_ELEMENTWISE_OPTIONS_INIT \
  {sizeof(bitmill_elementwise_options), BITMILL_NO_TENSOR, BITMILL_NO_TENSOR, 0, 1}

BITMILL_API bitmill_status bitmill_elementwise(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                               const bitmill_elementwise_options* options);

typedef struct bitmill_norm_options {
  size_t size;
  bitmill_tensor weight, bias, addend, addend_scale, sum;
  double eps;
} bitmill_norm_options;
#define BITMILL_NORM_OPTIONS_INIT \
  {sizeof(bitmill_norm_options),  \
   BITMILL_NO_TENSOR,             \
   BITMILL_NO_TENSOR,             \
   BITMILL_NO_TENSOR,             \
   BITMILL_NO_TENSOR,             \
   BITMILL_NO_TENSOR,             \
   1e-5}

BITMILL_API bitmill_status bitmill_rms_norm(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                            const bitmill_norm_options* options);
BITMILL_API bitmill_status bitmill_layer_norm(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                              const bitmill_norm_options* options);
BITMILL_API bitmill_status bitmill_softmax(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y);
BITMILL_API bitmill_status bitmill_argmax(const bitmill_context* context, bitmill_tensor x, bitmill_tensor indices);

typedef struct bitmill_rope_options {
  size_t size;
  int32_t adjacent;
  float magnitude;
} bitmill_rope_options;
#define BITMILL_ROPE_OPTIONS_INIT {sizeof(bitmill_rope_options), 0, 1}

BITMILL_API bitmill_status bitmill_rope(const bitmill_context* context, bitmill_tensor x, bitmill_tensor y,
                                        bitmill_tensor positions, bitmill_tensor frequencies, int64_t head_dim,
                                        const bitmill_rope_options* options);

typedef struct bitmill_attention_options {
  size_t size;
  double scale; /* 0 is 1 / sqrt(head_dim) */
  int64_t window;
  int32_t causal;
  float soft_cap;
} bitmill_attention_options;
#define BITMILL_ATTENTION_OPTIONS_INIT {sizeof(bitmill_attention_options), 0, 0, 1, 0}

BITMILL_API bitmill_status bitmill_attention(const bitmill_context* context, bitmill_tensor q, bitmill_tensor k,
                                             bitmill_tensor v, bitmill_tensor y, int64_t head_dim,
                                             const bitmill_attention_options* options);

typedef struct bitmill_cache bitmill_cache;
enum { BITMILL_TOKENS_PER_PAGE = 32 };

typedef struct bitmill_cache_options {
  size_t size;
  int64_t int8;
} bitmill_cache_options;
#define BITMILL_CACHE_OPTIONS_INIT {sizeof(bitmill_cache_options), 0}

typedef struct bitmill_paged_batch {
  bitmill_tensor positions, starts, page_table;
} bitmill_paged_batch;

BITMILL_API bitmill_status bitmill_cache_create(const bitmill_context* context, int64_t pages, int64_t kv_heads,
                                                int64_t head_dim, const bitmill_cache_options* options,
                                                bitmill_cache** cache);
BITMILL_API void bitmill_cache_free(bitmill_cache* cache);
BITMILL_API bitmill_status bitmill_paged_attention(const bitmill_context* context, bitmill_tensor q, bitmill_tensor k,
                                                   bitmill_tensor v, bitmill_tensor y, const bitmill_cache* cache,
                                                   const bitmill_paged_batch* batch,
                                                   const bitmill_attention_options* options);

/* ---- Models ---- */

typedef struct bitmill_model bitmill_model;

/* A NULL string is the default. */
typedef struct bitmill_model_options {
  size_t size;
  const char *device, *kv_type, *quantize, *chat_template;
  int64_t threads, context;
  const char* draft;
  int32_t deterministic, speculate;
  const char* const* lora; /* ends with NULL */
  int64_t gpu_memory;      /* bytes; 0: what is free */
} bitmill_model_options;
#define BITMILL_MODEL_OPTIONS_INIT {sizeof(bitmill_model_options), NULL, NULL, NULL, NULL, 0, 0, NULL, 0, 0, NULL, 0}

BITMILL_API bitmill_status bitmill_model_open(const char* name, const bitmill_model_options* options,
                                              bitmill_model** model);
BITMILL_API void bitmill_model_free(bitmill_model* model);
BITMILL_API int64_t bitmill_model_context(const bitmill_model* model);
BITMILL_API int64_t bitmill_model_vocab_size(const bitmill_model* model);

typedef struct bitmill_message {
  const char *role, *content;
} bitmill_message;

/* These three give an array or a string for `bitmill_free`. */
BITMILL_API bitmill_status bitmill_tokenize(const bitmill_model* model, const char* text, size_t bytes, int32_t special,
                                            int32_t** tokens, size_t* count);
BITMILL_API bitmill_status bitmill_chat_prompt(const bitmill_model* model, const bitmill_message* messages,
                                               size_t message_count, int32_t** tokens, size_t* count);
/* A zero byte follows the text. `bytes` may be NULL. */
BITMILL_API bitmill_status bitmill_detokenize(const bitmill_model* model, const int32_t* tokens, size_t count,
                                              char** text, size_t* bytes);

/* Gets whole UTF-8 characters, often none, with no zero byte after them. Returns 0 to cancel. */
typedef int32_t (*bitmill_text_callback)(void* user, const char* text, size_t bytes);

/* -1 leaves a setting to the checkpoint, or to chance for the seed. For a penalty, NaN does. */
typedef struct bitmill_generate_options {
  size_t size;
  bitmill_text_callback on_text;
  void* user;
  int64_t max_tokens, seed;
  double temperature, top_p, min_p;
  int32_t top_k, ignore_end_tokens;
  double repetition_penalty, frequency_penalty, presence_penalty;
  int64_t min_tokens;
  const char* const* stop;            /* ends with NULL */
  bitmill_text_callback on_reasoning; /* for `bitmill_chat` */
  const char *json_schema, *regex, *grammar;
  const char* lora;
} bitmill_generate_options;
#define BITMILL_NAN __builtin_nan("")
#define BITMILL_GENERATE_OPTIONS_INIT \
  {sizeof(bitmill_generate_options),  \
   NULL,                              \
   NULL,                              \
   -1,                                \
   -1,                                \
   -1,                                \
   -1,                                \
   -1,                                \
   -1,                                \
   0,                                 \
   BITMILL_NAN,                       \
   BITMILL_NAN,                       \
   BITMILL_NAN,                       \
   -1,                                \
   NULL,                              \
   NULL,                              \
   NULL,                              \
   NULL,                              \
   NULL,                              \
   NULL}

enum {
  BITMILL_END_TOKEN = 0,
  BITMILL_MAX_TOKENS = 1,
  BITMILL_CONTEXT_FULL = 2,
  BITMILL_CANCELLED = 3,
  BITMILL_STOP_STRING = 4,
  BITMILL_TOOL_CALLS = 5
};

/* `conversation` is the JSON of an OpenAI chat request: its `messages`, `tools` and whatever else shapes the prompt.
 * Gives the assistant's message in the same form, for `bitmill_free`. `message` and `stop` may be NULL. */
BITMILL_API bitmill_status bitmill_chat(bitmill_model* model, const char* conversation,
                                        const bitmill_generate_options* options, char** message, int32_t* stop);

/* Gives the new tokens, for `bitmill_free`, and why they stopped. `stop` may be NULL, and so may `tokens` with `count`.
 */
BITMILL_API bitmill_status bitmill_generate(bitmill_model* model, const int32_t* prompt, size_t prompt_count,
                                            const bitmill_generate_options* options, int32_t** tokens, size_t* count,
                                            int32_t* stop);
/* Writes `count` x `bitmill_model_vocab_size` floats to host memory. */
BITMILL_API bitmill_status bitmill_logits(bitmill_model* model, const int32_t* tokens, size_t count, float* logits);
/* `Model::embed`. Gives `count` x `*width` floats, for `bitmill_free`. */
BITMILL_API bitmill_status bitmill_embed_texts(bitmill_model* model, const char* const* texts, size_t count,
                                               float** vectors, size_t* width);

/* The same for CLIP's or SigLIP's images. Each is the bytes of a JPEG, PNG or WebP file. */
BITMILL_API bitmill_status bitmill_embed_images(bitmill_model* model, const void* const* files, const size_t* sizes,
                                                size_t count, float** vectors, size_t* width);

typedef struct bitmill_encode_options {
  size_t size;
  int32_t truncate;
  int32_t dimensions; /* not for `bitmill_rerank` */
} bitmill_encode_options;
#define BITMILL_ENCODE_OPTIONS_INIT {sizeof(bitmill_encode_options), 0, 0}

BITMILL_API bitmill_status bitmill_embed_texts_with(bitmill_model* model, const char* const* texts, size_t count,
                                                    const bitmill_encode_options* options, float** vectors,
                                                    size_t* width);

typedef struct bitmill_transcribe_options {
  size_t size;
  const char *language, *prompt;
  const char* format; /* "text", which NULL stands for, "json", "srt" or "vtt" */
  int64_t translate;
} bitmill_transcribe_options;
#define BITMILL_TRANSCRIBE_OPTIONS_INIT {sizeof(bitmill_transcribe_options), NULL, NULL, NULL, 0}

/* `Model::transcribe`, of the contents of an audio file. Gives a string, for `bitmill_free`. */
BITMILL_API bitmill_status bitmill_transcribe(bitmill_model* model, const char* file, size_t bytes,
                                              const bitmill_transcribe_options* options, char** text);

/* `Model::rerank`. Writes `count` floats. */
BITMILL_API bitmill_status bitmill_rerank(bitmill_model* model, const char* query, const char* const* documents,
                                          size_t count, const bitmill_encode_options* options, float* scores);

#ifdef __cplusplus
}
#endif

#endif
