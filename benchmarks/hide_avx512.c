/* An LD_PRELOAD library that makes CPUID report no AVX-512, AVX10, AVX-VNNI, AMX or GFNI.
 *
 * ONNX Runtime has no setting that limits its instruction set. With CPUID faulting (the flag
 * cpuid_fault in /proc/cpuinfo), each CPUID raises SIGSEGV, and the handler emulates it.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void emulate_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || code[0] != 0x0F || code[1] != 0xA2) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) {
        ebx &= ~0xDC230000u; /* AVX-512 F, DQ, IFMA, PF, ER, CD, BW, VL */
        ecx &= ~0x00005942u; /* AVX-512 VBMI, VBMI2, VNNI, BITALG, VPOPCNTDQ; GFNI */
        edx &= ~0x03C0010Cu; /* AVX-512 4VNNIW, 4FMAPS, VP2INTERSECT, FP16; AMX */
    } else if (leaf == 7 && subleaf == 1) {
        eax = edx = 0; /* AVX-VNNI, AVX-512 BF16, AVX10 and later extensions */
    }
    registers[REG_RAX] = eax, registers[REG_RBX] = ebx;
    registers[REG_RCX] = ecx, registers[REG_RDX] = edx;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void enable_cpuid_faulting(void) {
    struct sigaction action = {.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("cannot enable CPUID faulting");
        _exit(1);
    }
}
