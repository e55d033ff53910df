/* kernels/select.c: picks a kernel set that this processor runs. */
#include <string.h>

#include "base/sizes.h"
#include "base/text.h"
#include "kernels/cpu/set.h"

#ifdef TW_X86_SETS
#include <cpuid.h>

static const tw_kernels *avx2_if_it_runs(void)
{
    /* Not every compiler's __builtin_cpu_supports() knows F16C. */
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
               ? &tw_kernels_avx2
               : NULL;
}

static const tw_kernels *avx512_if_it_runs(void)
{
    bool runs = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return runs ? &tw_kernels_avx512 : NULL;
}
#else
#define avx2_if_it_runs() NULL
#define avx512_if_it_runs() NULL
#endif

static tw_status find_set(const char *name, const tw_kernels **kernels, tw_error *err)
{
    const struct {
        const char *name;
        const tw_kernels *kernels;
    } fastest_first[] = {
        {"avx512", avx512_if_it_runs()},
        {"avx2", avx2_if_it_runs()},
        {"reference", &tw_kernels_reference},
    };
    for (size_t i = 0; i < TW_COUNT(fastest_first); i++) {
        if (name ? strcmp(name, fastest_first[i].name) != 0 : !fastest_first[i].kernels)
            continue;
        if (!fastest_first[i].kernels)
            return tw_fail(err, TW_INVALID, "this processor cannot run the %s kernels", name);
        *kernels = fastest_first[i].kernels;
        return TW_OK;
    }
    return tw_fail(err, TW_INVALID, "unknown kernel set '%s'; there are reference, avx2, avx512",
                   name);
}

tw_status tw_kernels_select(const char *name, const tw_kernels **kernels, tw_error *err)
{
    if (name)
        return find_set(name, kernels, err);
    if (find_set(tw_env("THINWIRE_ISA"), kernels, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "THINWIRE_ISA");
    return TW_OK;
}

const char *tw_kernels_name(const tw_kernels *kernels)
{
    return kernels->name;
}
