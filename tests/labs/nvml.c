/* A stand-in for libnvidia-ml.so.1, which the real pynvml loads. nvml.py builds and steers it.
 *
 * Every call reads the file $STAND_IN_NVML, whose lines are "HOST GPU KEY VALUE". HOST and GPU may
 * be "*". The last line that matches wins, except for "xid" and "process", which are lists.
 */
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef void *Gpu; /* its index, plus one */
typedef struct { int gpu; char key[96], value[128]; } Line;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, ANY = -1, HOST_ITSELF = -2 };
static const u64 GIB = 1ULL << 30, RESERVED = 600ULL << 20;

#define INDEX(gpu) ((int)(intptr_t)(gpu) - 1)
#define HANDLE(index) ((Gpu)(intptr_t)((index) + 1))
#define ENTER(index) do { int error = enter(index, __func__); if (error) return error; } while (0)

static FILE *open_state(void) { return fopen(getenv("STAND_IN_NVML"), "re"); }

/* The next line with this key that concerns this host, and the GPU unless that is ANY. */
static int next(FILE *state, int index, const char *key, Line *line) {
    const char *here = getenv("MESHCTL_HOST");
    char text[400], host[64], gpu[16];
    while (fgets(text, sizeof text, state)) {
        if (sscanf(text, "%63s %15s %95s %127[^\n]", host, gpu, line->key, line->value) != 4) continue;
        line->gpu = strcmp(gpu, "*") ? atoi(gpu) : ANY;
        if (strcmp(host, "*") && (!here || strcmp(host, here))) continue;
        if (index != ANY && line->gpu != ANY && line->gpu != index) continue;
        if (!strcmp(line->key, key)) return 1;
    }
    return 0;
}

static int text_of(int index, const char *key, char *value) {
    FILE *state = open_state();
    Line line;
    int found = 0;
    for (; state && next(state, index, key, &line); found = 1) strcpy(value, line.value);
    if (state) fclose(state);
    return found;
}

static u64 number(int index, const char *key, u64 otherwise) {
    char value[128];
    return text_of(index, key, value) ? strtoull(value, NULL, 10) : otherwise;
}

static u64 about_call(int index, const char *what, const char *function) {
    char key[96];
    snprintf(key, sizeof key, "%s:%s", what, function);
    return number(index, key, 0);
}

static int enter(int index, const char *function) {
    while (about_call(index, "block", function)) usleep(10000);
    int error = about_call(index, "error", function);
    return error || index == HOST_ITSELF ? error : (int)about_call(index, "error", "*");
}

int nvmlInitWithFlags(unsigned flags) { ENTER(HOST_ITSELF); return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "an error that pynvml has no words for"; }

int nvmlSystemGetCudaDriverVersion(int *version) {
    ENTER(HOST_ITSELF);
    *version = number(HOST_ITSELF, "cuda", 12080);
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(HOST_ITSELF);
    *count = number(HOST_ITSELF, "count", 0);
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
    ENTER(index);
    *gpu = HANDLE(index);
    return 0;
}

/* "MIG-2-7" is instance 7 of GPU 2. */
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu *gpu) {
    int index, instance;
    if (sscanf(uuid, "MIG-%d-%d", &index, &instance) != 2) return NOT_FOUND;
    ENTER(index);
    *gpu = HANDLE(index + (instance << 8));
    return 0;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Gpu mig, Gpu *gpu) {
    *gpu = HANDLE(INDEX(mig) & 0xff);
    return 0;
}

int nvmlDeviceGetGpuInstanceId(Gpu mig, unsigned *id) { *id = INDEX(mig) >> 8; return 0; }

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *pci) {
    ENTER(INDEX(gpu));
    *pci = (Pci){.bus = 0x10 + INDEX(gpu)};
    return 0;
}

int nvmlDeviceGetUUID(Gpu gpu, char *uuid, unsigned size) {
    ENTER(INDEX(gpu));
    const char *machine = number(HOST_ITSELF, "one_machine", 1) ? NULL : getenv("MESHCTL_HOST");
    snprintf(uuid, size, "GPU-%02d-%s", INDEX(gpu), machine ? machine : "here");
    return 0;
}

int nvmlDeviceGetName(Gpu gpu, char *name, unsigned size) {
    ENTER(INDEX(gpu));
    if (!text_of(INDEX(gpu), "model", name)) strcpy(name, "Stand-in H100");
    return 0;
}

int nvmlDeviceGetMigMode(Gpu gpu, unsigned *current, unsigned *pending) {
    ENTER(INDEX(gpu));
    *current = *pending = number(INDEX(gpu), "mig", 0);
    return 0;
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned type, unsigned counter, u64 *count) {
    ENTER(INDEX(gpu));
    int uncorrected_since_reset = type == 1 && counter == 0;
    *count = uncorrected_since_reset ? number(INDEX(gpu), "ecc", 0) : 1000;
    return 0;
}

int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    ENTER(INDEX(gpu));
    *corrected = *uncorrected = 2; /* remaps that are done are no fault */
    *pending = number(INDEX(gpu), "remap_pending", 0);
    *failed = number(INDEX(gpu), "remap_failed", 0);
    return 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu gpu, u64 *reasons) {
    ENTER(INDEX(gpu));
    *reasons = number(INDEX(gpu), "clock_reasons", 1 /* idle */);
    return 0;
}

typedef struct { uint32_t id, scope; int64_t time, latency; unsigned type, error; u64 value; } Field;

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
    ENTER(INDEX(gpu));
    for (Field *field = fields; field < fields + count; field++) {
        field->error = field->id == 230 ? number(INDEX(gpu), "field_error", 0) : NOT_SUPPORTED;
        field->type = 1; /* unsigned int */
        field->value = field->error ? 0xdead : number(INDEX(gpu), "recovery_action", 0);
    }
    return 0;
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *is_up) {
    ENTER(INDEX(gpu));
    if (link >= number(INDEX(gpu), "nvlinks", 0)) return NOT_SUPPORTED;
    *is_up = link >= number(INDEX(gpu), "nvlinks_down", 0);
    return 0;
}

int nvmlDeviceGetNvLinkErrorCounter(Gpu gpu, unsigned link, unsigned counter, u64 *count) {
    ENTER(INDEX(gpu));
    const char *key = counter == 0 ? "nvlink_replays" : "nvlink_recoveries";
    *count = link == 1 && counter < 2 ? number(INDEX(gpu), key, 0) : 0;
    return 0;
}

typedef struct { uint8_t cluster[16]; unsigned status, clique, state; } Fabric;

int nvmlDeviceGetGpuFabricInfo(Gpu gpu, Fabric *fabric) {
    ENTER(INDEX(gpu));
    memset(fabric->cluster, number(INDEX(gpu), "fabric_cluster", 0), sizeof fabric->cluster);
    fabric->status = number(INDEX(gpu), "fabric_status", 0);
    fabric->clique = number(INDEX(gpu), "fabric_clique", 0);
    fabric->state = number(INDEX(gpu), "fabric_state", 0);
    return 0;
}

int nvmlDeviceGetC2cModeInfoV(Gpu gpu, unsigned *enabled) {
    ENTER(INDEX(gpu));
    *enabled = number(INDEX(gpu), "chip_to_chip", 0);
    return 0;
}

int nvmlDeviceGetBAR1MemoryInfo(Gpu gpu, u64 *bar1) {
    ENTER(INDEX(gpu));
    bar1[0] = bar1[1] = number(INDEX(gpu), "bar1", 128 * GIB);
    return 0;
}

typedef struct { unsigned pid; u64 bytes; unsigned instance, compute_instance; } Process;
enum { MAX_PROCESSES = 64 };

/* A process holds its memory while it lives, and after that while "lingering" is set. */
static unsigned processes(int index, Process *found) {
    FILE *state = open_state();
    Line line;
    unsigned count = 0;
    while (state && count < MAX_PROCESSES && next(state, index, "process", &line)) {
        Process *process = &found[count];
        *process = (Process){.instance = ~0U, .compute_instance = ~0U};
        sscanf(line.value, "%u %llu", &process->pid, &process->bytes);
        count += !kill(process->pid, 0) || errno == EPERM || number(index, "lingering", 0);
    }
    if (state) fclose(state);
    return count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, Process *listed) {
    ENTER(INDEX(gpu) & 0xff);
    Process found[MAX_PROCESSES];
    unsigned room = *count;
    *count = processes(INDEX(gpu), found);
    if (*count > room) return TOO_SMALL;
    if (*count) memcpy(listed, found, *count * sizeof *found);
    return 0;
}

static u64 used(int index) {
    Process found[MAX_PROCESSES];
    u64 bytes = number(index, "memory_used", 0);
    for (unsigned count = processes(index, found); count--;) bytes += found[count].bytes;
    return bytes;
}

/* Version 1 counts what the driver reserves as used. */
int nvmlDeviceGetMemoryInfo(Gpu gpu, u64 *memory) {
    ENTER(INDEX(gpu) & 0xff);
    memory[0] = 80 * GIB;
    memory[2] = used(INDEX(gpu)) + RESERVED;
    memory[1] = memory[0] - memory[2];
    return 0;
}

typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

int nvmlDeviceGetMemoryInfo_v2(Gpu gpu, Memory *memory) {
    ENTER(INDEX(gpu) & 0xff);
    u64 bytes = used(INDEX(gpu));
    *memory = (Memory){memory->version, 80 * GIB, RESERVED, 80 * GIB - RESERVED - bytes, bytes};
    return 0;
}

typedef struct { unsigned delivered; u64 gpus; } EventSet;
typedef struct { Gpu gpu; u64 type, data; unsigned instance, compute_instance; } Event;

static int xid_line(unsigned position, Line *line) {
    FILE *state = open_state();
    unsigned passed = 0;
    while (state && passed <= position && next(state, ANY, "xid", line)) passed++;
    if (state) fclose(state);
    return passed > position;
}

/* As with the driver, events from before the subscription are not delivered. */
int nvmlEventSetCreate(EventSet **set) {
    ENTER(HOST_ITSELF);
    *set = calloc(1, sizeof **set);
    for (Line line; xid_line((*set)->delivered, &line);) (*set)->delivered++;
    return 0;
}

int nvmlDeviceRegisterEvents(Gpu gpu, u64 types, EventSet *set) {
    ENTER(INDEX(gpu));
    if (!(types & 8)) return 0;
    set->gpus |= 1ULL << INDEX(gpu);
    const char *here = getenv("MESHCTL_HOST");
    FILE *state = fopen(getenv("STAND_IN_NVML"), "ae");
    if (!state) return 0;
    fprintf(state, "%s %d subscribed 1\n", here ? here : "*", INDEX(gpu));
    fclose(state);
    return 0;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited <= milliseconds; waited += 10, usleep(10000)) {
        ENTER(HOST_ITSELF);
        for (Line line; xid_line(set->delivered, &line);) {
            set->delivered++;
            if (!(set->gpus >> line.gpu & 1)) continue;
            *event = (Event){HANDLE(line.gpu), 8, 0, ~0U, ~0U};
            sscanf(line.value, "%llu %u", &event->data, &event->instance);
            return 0;
        }
    }
    return TIMEOUT;
}
