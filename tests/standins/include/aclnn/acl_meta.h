// The part of ACLNN that the stand-in has. The operators' headers include this one.
#pragma once

#include <acl/acl.h>

using aclnnStatus = int32_t;
struct aclTensor;
struct aclScalar;
struct aclIntArray;
struct aclTensorList;
struct aclOpExecutor;

#define STAND_IN_OPERATOR(name, ...)                                                                           \
    aclnnStatus name##GetWorkspaceSize(__VA_ARGS__, uint64_t *bytes, aclOpExecutor **executor);                \
    aclnnStatus name(void *workspace, uint64_t bytes, aclOpExecutor *executor, aclrtStream stream)

extern "C" {
aclTensor *aclCreateTensor(const int64_t *sizes, uint64_t count, aclDataType type, const int64_t *strides,
                           int64_t offset, aclFormat format, const int64_t *storage, uint64_t storage_count,
                           void *data);
aclScalar *aclCreateScalar(void *value, aclDataType type);
aclIntArray *aclCreateIntArray(const int64_t *values, uint64_t count);
aclTensorList *aclCreateTensorList(const aclTensor *const *tensors, uint64_t count);
aclnnStatus aclDestroyTensor(const aclTensor *tensor);
aclnnStatus aclDestroyScalar(const aclScalar *scalar);
aclnnStatus aclDestroyIntArray(const aclIntArray *array);
aclnnStatus aclDestroyTensorList(const aclTensorList *list);

using In = const aclTensor *;
STAND_IN_OPERATOR(aclnnMul, In self, In other, aclTensor *out);
STAND_IN_OPERATOR(aclnnAdd, In self, In other, const aclScalar *alpha, aclTensor *out);
STAND_IN_OPERATOR(aclnnCast, In self, aclDataType type, aclTensor *out);
STAND_IN_OPERATOR(aclnnInplaceCopy, aclTensor *self, In source);
STAND_IN_OPERATOR(aclnnMatmul, In self, In other, aclTensor *out, int8_t cube_math_type);
// clang-format off
#define STAND_IN_ATTENTION_PARAMETERS \
    In query, const aclTensorList *key, const aclTensorList *value, In p4, In mask, const aclIntArray *q_lengths, \
    const aclIntArray *kv_lengths, In p8, In p9, In p10, In p11, In p12, In p13, In p14, In table, In p16, In p17, \
    In p18, In p19, In p20, In p21, In p22, In p23, const aclIntArray *p24, In p25, In p26, In p27, In p28, In p29, \
    int64_t heads, double scale, int64_t before, int64_t after, char *layout, int64_t kv_heads, int64_t sparse_mode, \
    int64_t inner_precise, int64_t page, int64_t p39, bool wants_lse, int64_t p41, int64_t p42, int64_t p43, In out, \
    In lse
// clang-format on
STAND_IN_OPERATOR(aclnnFusedInferAttentionScoreV4, STAND_IN_ATTENTION_PARAMETERS);
}
