/* The input of generate-bindings. */
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_log.h>

/* Macros and anonymous enumerations have no C type. Each constant is declared with the type of the field or parameter
 * that holds it; generate-bindings removes the prefix. */
#define U64(name) const uint64_t typed_##name = name;
#define I64(name) const int64_t typed_##name = name;
#define U32(name) const uint32_t typed_##name = name;
#define SIZE(name) const size_t typed_##name = name;
#define INT(name) const int typed_##name = name;

/* Capabilities and operation flags. */
U64(FI_MSG) U64(FI_RMA) U64(FI_TAGGED) U64(FI_READ) U64(FI_WRITE) U64(FI_RECV) U64(FI_SEND) U64(FI_REMOTE_READ)
U64(FI_REMOTE_WRITE) U64(FI_REMOTE_CQ_DATA) U64(FI_MORE) U64(FI_PEEK) U64(FI_COMPLETION) U64(FI_INJECT)
U64(FI_INJECT_COMPLETE) U64(FI_TRANSMIT_COMPLETE) U64(FI_DELIVERY_COMPLETE) U64(FI_AFFINITY) U64(FI_LOCAL_COMM)
U64(FI_REMOTE_COMM) U64(FI_SOURCE) U64(FI_DISCARD) U64(FI_SYNC_ERR) U64(FI_CLAIM) U64(FI_DIRECTED_RECV)
U64(FI_SELECTIVE_COMPLETION) U64(FI_SYMMETRIC) U64(FI_ORDER_SAS)

/* Special addresses. They are signed because bindgen 0.60 cannot evaluate a constant above INT64_MAX. */
I64(FI_ADDR_UNSPEC) I64(FI_ADDR_NOTAVAIL)

/* Object classes. */
SIZE(FI_CLASS_FABRIC) SIZE(FI_CLASS_DOMAIN) SIZE(FI_CLASS_EP) SIZE(FI_CLASS_AV) SIZE(FI_CLASS_MR) SIZE(FI_CLASS_EQ)
SIZE(FI_CLASS_CQ)

/* The address format and traffic classes. */
U32(FI_FORMAT_UNSPEC) U32(FI_TC_UNSPEC) U32(FI_TC_DSCP) U32(FI_TC_BEST_EFFORT) U32(FI_TC_LOW_LATENCY)
U32(FI_TC_DEDICATED_ACCESS) U32(FI_TC_BULK_DATA) U32(FI_TC_SCAVENGER) U32(FI_TC_NETWORK_CTRL)

/* Registration modes, control commands, and the error numbers that are not the system's. */
INT(FI_MR_BASIC) INT(FI_MR_VIRT_ADDR) INT(FI_MR_PROV_KEY) INT(FI_GETOPSFLAG) INT(FI_SETOPSFLAG) INT(FI_ENABLE)
INT(FI_EOTHER) INT(FI_ETOOSMALL) INT(FI_EOPBADSTATE) INT(FI_EAVAIL) INT(FI_EBADFLAGS) INT(FI_EDOMAIN) INT(FI_ENOCQ)
INT(FI_ETRUNC) INT(FI_ENOAV)
