// The floor of the verbs link for two ranks: copy into registered memory, post, poll and add.
// `boltmesh run --link virtual` provides the device, and the ranks meet in a directory.
//
// A send must span as many frames as its receive, so each of two queue pairs carries one size:
// whole chunks, and single frames for the rest. The ranks move in step and each keeps two steps'
// worth of receives posted, so no send is early and no credit is needed.
//
// Like boltmesh, it has room for a header in each message, which costs a chunk one more frame.

#include "client.h"

#if !defined(NO_VERBS) && __has_include(<infiniband/verbs.h>)

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
  FRAME_BYTES = 4096,
  HEADER_BYTES = 136,
  MAX_CHUNK_BYTES = 256 << 10,
  MAX_UNITS = MAX_CHUNK_BYTES / FRAME_BYTES + 1,
};

// Holds one message to send, and then a ring of two to receive.
struct lane {
  struct ibv_qp *qp;
  char *memory;
  size_t unit_bytes, step_units, next_slot;
};

struct address {
  union ibv_gid gid;
  uint32_t lid, qp_numbers[2];
};

static struct lane lanes[2];
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static size_t chunk_bytes, message_bytes;
static void *library;
static int rank;

static void *load(const char *name) {
  void *address = dlsym(library, name);
  if (!address) die("%s", dlerror());
  return address;
}

#define VERB(name) ((__typeof__(&ibv_##name))load("ibv_" #name))
#define CHECK(condition) ((condition) ? (void)0 : die("failed: %s", #condition))

static char *slot(struct lane *lane, size_t number) {
  return lane->memory + message_bytes + number % (2 * lane->step_units) * lane->unit_bytes;
}

static void post_receives(struct lane *lane, size_t first, size_t units) {
  struct ibv_sge sges[MAX_UNITS];
  struct ibv_recv_wr chain[MAX_UNITS], *bad;
  for (size_t i = 0; i < units; i++) {
    sges[i] = (struct ibv_sge){(uintptr_t)slot(lane, first + i), lane->unit_bytes, mr->lkey};
    chain[i] = (struct ibv_recv_wr){.next = i + 1 < units ? chain + i + 1 : NULL, .sg_list = sges + i, .num_sge = 1};
  }
  CHECK(ibv_post_recv(lane->qp, chain, &bad) == 0);
}

// Sends `units`, and waits until they have left and as many have arrived.
static void trade(struct lane *lane, size_t units) {
  static size_t completed[3]; // Receives on each lane, then sends.
  struct ibv_sge sges[MAX_UNITS];
  struct ibv_send_wr chain[MAX_UNITS], *bad;
  for (size_t i = 0; i < units; i++) {
    sges[i] = (struct ibv_sge){(uintptr_t)lane->memory + i * lane->unit_bytes, lane->unit_bytes, mr->lkey};
    chain[i].wr_id = 1, chain[i].next = i + 1 < units ? chain + i + 1 : NULL;
    chain[i].sg_list = sges + i, chain[i].num_sge = 1;
    chain[i].opcode = IBV_WR_SEND, chain[i].send_flags = IBV_SEND_SIGNALED;
  }
  CHECK(ibv_post_send(lane->qp, chain, &bad) == 0);

  size_t *arrived = completed + (lane - lanes), *left = completed + 2;
  while (*arrived < units || *left < units) {
    struct ibv_wc done[32];
    int count = ibv_poll_cq(cq, 32, done);
    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
      CHECK(done[i].status == IBV_WC_SUCCESS);
      completed[done[i].wr_id ? 2 : done[i].qp_num == lanes[1].qp->qp_num]++;
    }
  }
  *arrived -= units, *left -= units;
}

static void sum(void *data, size_t count, enum dtype dtype) {
  size_t width = width_bytes(dtype), bytes = count * width;
  for (size_t at = 0; at < bytes; at += chunk_bytes) {
    size_t length = least(chunk_bytes, bytes - at);
    struct lane *lane = lanes + (length == chunk_bytes);
    size_t unit = lane->unit_bytes, units = (length + HEADER_BYTES + unit - 1) / unit;
    memcpy(lane->memory, (char *)data + at, length);
    trade(lane, units);
    for (size_t i = 0; i * unit < length; i++)
      add((char *)data + at + i * unit, slot(lane, lane->next_slot + i), least(unit, length - i * unit) / width, dtype);
    post_receives(lane, lane->next_slot, units);
    lane->next_slot += units;
  }
}

// No receive may stay posted, so the ranks fill each other's.
static void release(void) {
  for (int i = 0; i < 4; i++) trade(lanes + i / 2, lanes[i / 2].step_units);
  for (int i = 0; i < 2; i++) CHECK(VERB(destroy_qp)(lanes[i].qp) == 0);
  CHECK(VERB(destroy_cq)(cq) == 0 && VERB(dereg_mr)(mr) == 0);
  CHECK(VERB(dealloc_pd)(pd) == 0 && VERB(close_device)(context) == 0);
}

// Also a barrier.
static struct address swap(const char *directory, const char *name, struct address address) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%d", directory, name, rank);
  FILE *file = fopen(path, "w");
  CHECK(file && fwrite(&address, sizeof address, 1, file) == 1 && fclose(file) == 0);
  snprintf(path, sizeof path, "%s/%s-%d", directory, name, !rank);
  for (size_t found = 0; !found; usleep(1000)) {
    if ((file = fopen(path, "r"))) found = fread(&address, sizeof address, 1, file), fclose(file);
  }
  return address;
}

static int find_ipv4_gid(union ibv_gid *gid) {
  static const uint8_t prefix[12] = {[10] = 0xff, 0xff};
  for (int index = 0; VERB(query_gid)(context, 1, index, gid) == 0; index++) {
    if (memcmp(gid->raw, prefix, sizeof prefix) == 0) return index;
  }
  die("the device has no IPv4-mapped GID");
}

static void connect_lane(int i, struct address theirs, int gid_index) {
  struct ibv_qp_attr attr = {
      .port_num = 1,
      .qp_access_flags = IBV_ACCESS_LOCAL_WRITE,
      .path_mtu = IBV_MTU_4096,
      .dest_qp_num = theirs.qp_numbers[i],
      .ah_attr = {.grh = {.dgid = theirs.gid, .sgid_index = gid_index, .hop_limit = 1},
                  .dlid = theirs.lid, .is_global = 1, .port_num = 1},
  };
  const enum ibv_qp_state states[] = {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN};
  for (int step = 0; step < 3; step++) {
    attr.qp_state = states[step];
    CHECK(VERB(modify_qp)(lanes[i].qp, &attr, IBV_QP_STATE | masks[step]) == 0);
  }
}

struct peer open_bare_verbs(size_t chunk) {
  const char *path = getenv("BOLTMESH_VERBS_LIB"), *own = getenv("MLX_RANK"), *directory = getenv("MEET");
  if (!path || !own || !directory) die("set MEET to an empty directory, under boltmesh run -n 2 --link virtual");
  CHECK(chunk >= FRAME_BYTES && chunk <= MAX_CHUNK_BYTES && (chunk & (chunk - 1)) == 0);
  if (!(library = dlopen(path, RTLD_NOW))) die("%s", dlerror());
  rank = atoi(own), chunk_bytes = chunk, message_bytes = chunk + FRAME_BYTES;

  struct ibv_device **devices = VERB(get_device_list)(NULL);
  CHECK(devices && devices[0] && (context = VERB(open_device)(devices[0])));
  VERB(free_device_list)(devices);
  struct ibv_port_attr port = {0};
  CHECK(VERB(query_port)(context, 1, (void *)&port) == 0 && (pd = VERB(alloc_pd)(context)));
  struct address ours = {.lid = port.lid};
  int gid_index = find_ipv4_gid(&ours.gid);

  // Aligned to its own size, the region starts on a page and crosses no multiple of 4 GiB.
  void *memory;
  CHECK(posix_memalign(&memory, 16 * chunk, 16 * chunk) == 0);
  CHECK(mr = VERB(reg_mr)(pd, memset(memory, 0, 16 * chunk), 16 * chunk, 7));
  CHECK(cq = VERB(create_cq)(context, 8 * MAX_UNITS, NULL, NULL, 0));
  for (int i = 0; i < 2; i++) {
    size_t unit = i ? message_bytes : FRAME_BYTES;
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UC, .cap = {2 * MAX_UNITS, 2 * MAX_UNITS, 1, 1, 0}};
    lanes[i] = (struct lane){VERB(create_qp)(pd, &attr), (char *)memory + 8 * chunk * i, unit, message_bytes / unit, 0};
    CHECK(lanes[i].qp);
    ours.qp_numbers[i] = lanes[i].qp->qp_num;
  }

  struct address theirs = swap(directory, "address", ours);
  for (int i = 0; i < 2; i++) {
    connect_lane(i, theirs, gid_index);
    for (int half = 0; half < 2; half++) post_receives(lanes + i, half * lanes[i].step_units, lanes[i].step_units);
  }
  swap(directory, "ready", ours);
  return (struct peer){.rank = rank, .size = 2, .sum = sum, .close = release};
}

#else

struct peer open_bare_verbs(size_t chunk) {
  (void)chunk;
  die("the client was built without infiniband/verbs.h");
}

#endif
