#include "tests/kernels/rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/mix.h"
#include "kernels/scalar.h"

/* The guards read as NaN in every type, so a stray read shows as well as a stray write. */
enum { GUARD_BYTES = 256, GUARD_BYTE = 0xff };

tw_status rig_open(rig *r, tw_device *device, tw_error *err)
{
    *r = (rig){.device = device, .ops = device->ops, .err = err};
    const tw_kernels *kernels;
    TW_TRY(tw_kernels_select("reference", &kernels, err));
    return tw_device_open_cpu(kernels, 1, &r->reference, err);
}

tw_status rig_close(rig *r)
{
    while (r->arrays) {
        array *a = r->arrays;
        r->arrays = a->next;
        r->ops->free(r->device, (char *)a->device - a->lead_bytes);
        tw_array_free((char *)a->before - a->lead_bytes);
        tw_array_free((char *)a->after - a->lead_bytes);
        tw_array_free(a);
    }
    tw_device_close(r->reference);
    return r->failed ? TW_INVALID : TW_OK;
}

static char *needed(void *memory)
{
    if (!memory) {
        fputs("the conformance cases ran out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

static size_t guarded_bytes(const array *a)
{
    return a->lead_bytes + a->bytes + GUARD_BYTES;
}

static array *add_array(rig *r, tw_dtype type, size_t count, size_t skew)
{
    array *a = (array *)needed(tw_array_alloc(sizeof *a));
    *a = (array){
        .count = count,
        .bytes = count * tw_dtype_bytes(type),
        .type = type,
        .lead_bytes = GUARD_BYTES + skew * tw_dtype_bytes(type),
        .next = r->arrays,
    };
    r->arrays = a;
    size_t bytes = guarded_bytes(a);
    a->device = needed(r->ops->alloc(r->device, bytes)) + a->lead_bytes;
    a->before = (char *)memset(needed(tw_array_alloc(bytes)), GUARD_BYTE, bytes) + a->lead_bytes;
    a->after = needed(tw_array_alloc(bytes)) + a->lead_bytes;
    for (size_t i = 0; i < count; i++)
        rig_set(a->before, type, i, tw_mix_uniform(1, r->draws++));
    return a;
}

array *rig_array(rig *r, tw_dtype type, size_t count)
{
    /* Half are aligned, since a device may have a faster path for those. */
    uint64_t draw = tw_mix(2, r->draws++);
    return add_array(r, type, count, draw % 2 ? 0 : draw / 2 % 16);
}

array *rig_factor(rig *r, size_t length, size_t rank)
{
    array *a = add_array(r, TW_F32, tw_factor_floats(length, rank), 0);
    a->length = length;
    a->stride = tw_factor_stride(length);
    for (size_t k = 0; k < rank; k++)
        memset((float *)a->before + k * a->stride + length, 0,
               (a->stride - length) * sizeof(float));
    return a;
}

static void move_guarded(rig *r, const array *a, void *to, const void *from, bool to_host)
{
    tw_copy_op op = {
        .to = (char *)to - a->lead_bytes,
        .from = (const char *)from - a->lead_bytes,
        .count = guarded_bytes(a),
        .to_type = TW_U8,
        .from_type = TW_U8,
        .to_host = to_host,
        .from_host = !to_host,
    };
    r->ops->copy(r->device, &op, 1);
}

void rig_upload(rig *r)
{
    for (const array *a = r->arrays; a; a = a->next)
        move_guarded(r, a, a->device, a->before, false);
}

static void check_surroundings(rig *r, const array *a)
{
    const char *before = a->before;
    const char *after = a->after;
    rig_context(r, "an array of %zu %s", a->count, tw_dtype_name(a->type));
    rig_same_bytes(r, "the guard before it", after - a->lead_bytes, before - a->lead_bytes,
                   a->lead_bytes);
    rig_same_bytes(r, "the guard after it", after + a->bytes, before + a->bytes, GUARD_BYTES);
    for (size_t start = 0; a->stride && start < a->count; start += a->stride)
        for (size_t i = start + a->length; i < start + a->stride; i++)
            rig_near(r, "padding", i, rig_get(after, TW_F32, i), 0, 0);
}

void rig_download(rig *r)
{
    for (const array *a = r->arrays; a; a = a->next)
        move_guarded(r, a, a->after, a->device, true);
    tw_error err;
    if (r->ops->sync(r->device, &err) != TW_OK)
        rig_fail(r, "%s", err.message);
    for (const array *a = r->arrays; a; a = a->next) {
        check_surroundings(r, a);
        for (size_t i = 0; i < a->bytes; i += sizeof(uint64_t)) {
            uint64_t word; /* the last one runs into the guard */
            memcpy(&word, (const char *)a->after + i, sizeof word);
            r->digest = tw_mix(r->digest, word);
        }
    }
}

double rig_get(const void *values, tw_dtype type, size_t index)
{
    if (type == TW_F32)
        return ((const float *)values)[index];
    uint16_t half = ((const uint16_t *)values)[index];
    return type == TW_BF16 ? tw_from_bf16(half) : tw_from_f16(half);
}

void rig_set(void *values, tw_dtype type, size_t index, float value)
{
    if (type == TW_F32)
        ((float *)values)[index] = value;
    else if (type == TW_U8)
        ((uint8_t *)values)[index] = (uint8_t)(value * 128 + 128);
    else
        ((uint16_t *)values)[index] = type == TW_BF16 ? tw_to_bf16(value) : tw_to_f16(value);
}

void rig_context(rig *r, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(r->context, sizeof r->context, format, args);
    va_end(args);
}

void rig_fail(rig *r, const char *format, ...)
{
    if (r->failed)
        return;
    r->failed = true;
    char message[256];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    tw_error_set(r->err, TW_INVALID, "%s: %s", r->context, message);
}

void rig_near(rig *r, const char *what, size_t index, double got, double want, double tolerance)
{
    if (!(got == want || fabs(got - want) <= tolerance || (isnan(got) && isnan(want))))
        rig_fail(r, "%s[%zu] is %.9g, expected %.9g within %.2g", what, index, got, want,
                 tolerance);
}

void rig_same_bytes(rig *r, const char *what, const void *got, const void *want, size_t bytes)
{
    if (memcmp(got, want, bytes) == 0)
        return;
    size_t at = 0;
    while (((const char *)got)[at] == ((const char *)want)[at])
        at++;
    rig_fail(r, "%s differs at byte %zu of %zu", what, at, bytes);
}

void rig_matches(rig *r, const char *what, const array *a)
{
    rig_same_bytes(r, what, a->after, a->before, a->bytes);
}
