/* The VI Provider Library (VIPL) 1.0 on lanai. Link with -lvipl.
 *
 * Names, layouts and codes are those of the Virtual Interface Architecture. All functions are
 * thread-safe. Timeouts are in milliseconds. Set LANAI_LOG=info to log the reason for each failure.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef VIPL_H
#define VIPL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Basic types */

typedef void *VIP_PVOID;
typedef int VIP_BOOLEAN;
typedef char VIP_CHAR;
typedef unsigned char VIP_UCHAR;
typedef unsigned short VIP_USHORT;
typedef unsigned long VIP_ULONG;
typedef uint8_t VIP_UINT8;
typedef uint16_t VIP_UINT16;
typedef uint32_t VIP_UINT32;
typedef uint64_t VIP_UINT64;

#define VIP_FALSE 0
#define VIP_TRUE 1
#define VIP_INFINITE (~0UL)

/* Handles are never reused. A closed or destroyed one yields VIP_INVALID_PARAMETER. */
typedef VIP_PVOID VIP_NIC_HANDLE;
typedef VIP_PVOID VIP_VI_HANDLE;
typedef VIP_PVOID VIP_CQ_HANDLE;
typedef VIP_PVOID VIP_CONN_HANDLE;
typedef VIP_PVOID VIP_PROTECTION_HANDLE;
typedef VIP_UINT32 VIP_MEM_HANDLE;

typedef enum {
    VIP_SUCCESS = 0,
    VIP_NOT_DONE = 1,
    VIP_INVALID_PARAMETER = 2,
    VIP_ERROR_RESOURCE = 3,
    VIP_TIMEOUT = 4,
    VIP_REJECT = 5,
    VIP_INVALID_RELIABILITY_LEVEL = 6,
    VIP_INVALID_MTU = 7,
    VIP_INVALID_QOS = 8,
    VIP_INVALID_PTAG = 9,
    VIP_INVALID_RDMAREAD = 10,
    VIP_DESCRIPTOR_ERROR = 11,
    VIP_INVALID_STATE = 12,
    VIP_ERROR_NAMESERVICE = 13,
    VIP_NO_MATCH = 14,
    VIP_NOT_REACHABLE = 15
} VIP_RETURN;

/* Descriptors */

#define VIP_DESCRIPTOR_ALIGNMENT 64

typedef union {
    VIP_UINT64 AddressBits;
    VIP_PVOID Address;
} VIP_PVOID64;

typedef struct {
    VIP_PVOID64 Next;          /* Reserved for the library. */
    VIP_MEM_HANDLE NextHandle; /* Reserved for the library. */
    VIP_UINT16 SegCount;       /* The number of segments that follow, including an address segment. */
    VIP_UINT16 Control;        /* VIP_CONTROL_* */
    VIP_UINT32 Reserved;       /* Must be zero. */
    VIP_UINT32 ImmediateData;
    VIP_UINT32 Length;         /* On completion, the number of bytes transferred. */
    VIP_UINT32 Status;         /* VIP_STATUS_*, set when the descriptor is dequeued. */
} VIP_CONTROL_SEGMENT;

typedef struct {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Reserved;
} VIP_ADDRESS_SEGMENT;

typedef struct {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Length;
} VIP_DATA_SEGMENT;

typedef union {
    VIP_ADDRESS_SEGMENT Remote; /* The first segment of an RDMA write or read. */
    VIP_DATA_SEGMENT Local;
} VIP_DESCRIPTOR_SEGMENT;

/* Additional segments may follow the structure in memory. */
typedef struct _VIP_DESCRIPTOR {
    VIP_CONTROL_SEGMENT CS;
    VIP_DESCRIPTOR_SEGMENT DS[2];
} VIP_DESCRIPTOR;

#define VIP_CONTROL_OP_SENDRECV 0x0000
#define VIP_CONTROL_OP_RDMAWRITE 0x0001
#define VIP_CONTROL_OP_RDMAREAD 0x0002
#define VIP_CONTROL_OP_RESERVED 0x0003
#define VIP_CONTROL_OP_MASK 0x0003
#define VIP_CONTROL_IMMEDIATE 0x0004
#define VIP_CONTROL_QFENCE 0x0008
#define VIP_CONTROL_RESERVED 0xFFF0

#define VIP_STATUS_DONE 0x00000001
#define VIP_STATUS_FORMAT_ERROR 0x00000002
#define VIP_STATUS_PROTECTION_ERROR 0x00000004
#define VIP_STATUS_LENGTH_ERROR 0x00000008
#define VIP_STATUS_PARTIAL_ERROR 0x00000010
#define VIP_STATUS_DESC_FLUSHED_ERROR 0x00000020
#define VIP_STATUS_TRANSPORT_ERROR 0x00000040
#define VIP_STATUS_RDMA_PROT_ERROR 0x00000080
#define VIP_STATUS_REMOTE_DESC_ERROR 0x00000100
#define VIP_STATUS_ERROR_MASK 0x000001FE
#define VIP_STATUS_OP_SEND 0x00000000
#define VIP_STATUS_OP_RECEIVE 0x00010000
#define VIP_STATUS_OP_RDMA_WRITE 0x00020000
#define VIP_STATUS_OP_REMOTE_RDMA_WRITE 0x00030000
#define VIP_STATUS_OP_RDMA_READ 0x00040000
#define VIP_STATUS_OP_MASK 0x00070000
#define VIP_STATUS_IMMEDIATE 0x00080000
#define VIP_STATUS_RESERVED 0xFFF0FE00

/* Attributes and addresses */

typedef VIP_USHORT VIP_RELIABILITY_LEVEL;

#define VIP_SERVICE_UNRELIABLE 0x01
#define VIP_SERVICE_RELIABLE_DELIVERY 0x02
#define VIP_SERVICE_RELIABLE_RECEPTION 0x04

/* The value is not a pointer but an 802.1p priority, from 0 (best effort) to 7, as in (VIP_QOS)5. */
typedef VIP_PVOID VIP_QOS;

typedef enum {
    VIP_STATE_IDLE = 0,
    VIP_STATE_CONNECTED = 1,
    VIP_STATE_CONNECT_PENDING = 2,
    VIP_STATE_ERROR = 3
} VIP_VI_STATE;

typedef struct {
    VIP_RELIABILITY_LEVEL ReliabilityLevel;
    VIP_ULONG MaxTransferSize;
    VIP_QOS QoS;
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_VI_ATTRIBUTES;

typedef struct {
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_MEM_ATTRIBUTES;

typedef struct {
    VIP_CHAR Name[64];
    VIP_ULONG HardwareVersion;
    VIP_ULONG ProviderVersion;
    VIP_UINT16 NicAddressLen;
    const VIP_UINT8 *LocalNicAddress; /* Valid until the NIC is closed. */
    VIP_BOOLEAN ThreadSafe;
    VIP_UINT16 MaxDiscriminatorLen;
    VIP_ULONG MaxRegisterBytes;
    VIP_ULONG MaxRegisterRegions;
    VIP_ULONG MaxRegisterBlockBytes;
    VIP_ULONG MaxVI;
    VIP_ULONG MaxDescriptorsPerQueue;
    VIP_ULONG MaxSegmentsPerDesc;
    VIP_ULONG MaxCQ;
    VIP_ULONG MaxCQEntries;
    VIP_ULONG MaxTransferSize;
    VIP_ULONG NativeMTU;
    VIP_ULONG MaxPtags;
    VIP_RELIABILITY_LEVEL ReliabilityLevelSupport;
    VIP_RELIABILITY_LEVEL RDMAReadSupport;
} VIP_NIC_ATTRIBUTES;

/* HostAddress holds the six-byte host address and then the discriminator, and extends past the structure.
 * An address that VipConnectWait writes needs NicAddressLen + MaxDiscriminatorLen bytes there. */
typedef struct {
    VIP_UINT16 HostAddressLen;
    VIP_UINT16 DiscriminatorLen;
    VIP_UINT8 HostAddress[1];
} VIP_NET_ADDRESS;

#define VIP_SMI_AUTODISCOVERY ((VIP_ULONG)1)

typedef struct {
    VIP_ULONG NumberOfHops;
    VIP_NET_ADDRESS **ADAddrArray; /* The caller's output addresses. */
    VIP_ULONG NumAdAddrs;          /* In: the array's length. Out: the number of nodes that responded. */
} VIP_AUTODISCOVERY_LIST;

/* Asynchronous errors */

typedef enum {
    VIP_RESOURCE_NIC = 0,
    VIP_RESOURCE_VI = 1,
    VIP_RESOURCE_CQ = 2,
    VIP_RESOURCE_DESCRIPTOR = 3
} VIP_RESOURCE_CODE;

typedef enum {
    VIP_ERROR_POST_DESC = 0,
    VIP_ERROR_CONN_LOST = 1,
    VIP_ERROR_RECVQ_EMPTY = 2,
    VIP_ERROR_VI_OVERRUN = 3,
    VIP_ERROR_RDMAW_PROT = 4,
    VIP_ERROR_RDMAW_DATA = 5,
    VIP_ERROR_RDMAW_ABORT = 6,
    VIP_ERROR_RDMAR_PROT = 7,
    VIP_ERROR_COMP_PROT = 8,
    VIP_ERROR_RDMA_TRANSPORT = 9,
    VIP_ERROR_CATASTROPHIC = 10
} VIP_ERROR_CODE;

typedef struct {
    VIP_NIC_HANDLE NicHandle;
    VIP_VI_HANDLE ViHandle;
    VIP_CQ_HANDLE CQHandle;
    VIP_DESCRIPTOR *DescriptorPtr;
    VIP_ULONG OpCode;
    VIP_RESOURCE_CODE ResourceCode;
    VIP_ERROR_CODE ErrorCode;
} VIP_ERROR_DESCRIPTOR;

/* NICs. A name is VINIC, VINIC3, nic3, /dev/via3, /dev/via_eth3, /dev/clanvi3, the path of a socket or a
 * PCI address. All handles that a process has for one NIC have the same address. */

VIP_RETURN VipOpenNic(const VIP_CHAR *name, VIP_NIC_HANDLE *nic);
/* Also destroys all objects that were created with this handle. */
VIP_RETURN VipCloseNic(VIP_NIC_HANDLE nic);
VIP_RETURN VipQueryNic(VIP_NIC_HANDLE nic, VIP_NIC_ATTRIBUTES *attributes);
VIP_RETURN VipQuerySystemManagementInfo(VIP_NIC_HANDLE nic, VIP_ULONG kind, VIP_PVOID info);
/* The handler runs on a thread of the library. NULL removes it. */
VIP_RETURN VipErrorCallback(VIP_NIC_HANDLE nic, VIP_PVOID context,
                            void (*handler)(VIP_PVOID context, VIP_ERROR_DESCRIPTOR *error));

/* Memory. A NULL Ptag in any attributes selects the first tag that VipCreatePtag returns for that handle. */

VIP_RETURN VipCreatePtag(VIP_NIC_HANDLE nic, VIP_PROTECTION_HANDLE *tag);
VIP_RETURN VipDestroyPtag(VIP_NIC_HANDLE nic, VIP_PROTECTION_HANDLE tag);
VIP_RETURN VipRegisterMem(VIP_NIC_HANDLE nic, VIP_PVOID start, VIP_ULONG length,
                          VIP_MEM_ATTRIBUTES *attributes, VIP_MEM_HANDLE *region);
VIP_RETURN VipDeregisterMem(VIP_NIC_HANDLE nic, VIP_PVOID start, VIP_MEM_HANDLE region);
VIP_RETURN VipQueryMem(VIP_NIC_HANDLE nic, VIP_PVOID start, VIP_MEM_HANDLE region,
                       VIP_MEM_ATTRIBUTES *attributes);
VIP_RETURN VipSetMemAttributes(VIP_NIC_HANDLE nic, VIP_PVOID start, VIP_MEM_HANDLE region,
                               VIP_MEM_ATTRIBUTES *attributes);
/* An extension. Allocates zeroed, registered, DMA-mapped memory, which is aligned for descriptors and
 * needs no bounce buffers. VipDeregisterMem frees it. */
VIP_RETURN LanaiAllocateMem(VIP_NIC_HANDLE nic, VIP_ULONG length, VIP_MEM_ATTRIBUTES *attributes,
                            VIP_PVOID *start, VIP_MEM_HANDLE *region);

/* VIs. Either completion queue may be NULL. */

VIP_RETURN VipCreateVi(VIP_NIC_HANDLE nic, VIP_VI_ATTRIBUTES *attributes, VIP_CQ_HANDLE send_cq,
                       VIP_CQ_HANDLE recv_cq, VIP_VI_HANDLE *vi);
/* The VI must be idle, and all its descriptors must have been dequeued. */
VIP_RETURN VipDestroyVi(VIP_VI_HANDLE vi);
VIP_RETURN VipQueryVi(VIP_VI_HANDLE vi, VIP_VI_STATE *state, VIP_VI_ATTRIBUTES *attributes,
                      VIP_BOOLEAN *send_queue_empty, VIP_BOOLEAN *recv_queue_empty);
VIP_RETURN VipSetViAttributes(VIP_VI_HANDLE vi, VIP_VI_ATTRIBUTES *attributes);

/* Connections */

VIP_RETURN VipConnectWait(VIP_NIC_HANDLE nic, VIP_NET_ADDRESS *local, VIP_ULONG timeout,
                          VIP_NET_ADDRESS *client, VIP_VI_ATTRIBUTES *client_attributes,
                          VIP_CONN_HANDLE *request);
/* After a failure the request is still pending, and must be accepted or rejected. */
VIP_RETURN VipConnectAccept(VIP_CONN_HANDLE request, VIP_VI_HANDLE vi);
VIP_RETURN VipConnectReject(VIP_CONN_HANDLE request);
VIP_RETURN VipConnectRequest(VIP_VI_HANDLE vi, VIP_NET_ADDRESS *local, VIP_NET_ADDRESS *server,
                             VIP_ULONG timeout, VIP_VI_ATTRIBUTES *server_attributes);
VIP_RETURN VipConnectPeerRequest(VIP_VI_HANDLE vi, VIP_NET_ADDRESS *local, VIP_NET_ADDRESS *peer,
                                 VIP_ULONG timeout);
VIP_RETURN VipConnectPeerDone(VIP_VI_HANDLE vi, VIP_VI_ATTRIBUTES *peer_attributes);
VIP_RETURN VipConnectPeerWait(VIP_VI_HANDLE vi, VIP_VI_ATTRIBUTES *peer_attributes);
/* Makes the VI idle, and completes every posted descriptor. */
VIP_RETURN VipDisconnect(VIP_VI_HANDLE vi);

/* Transfers. `region` is the registration that holds the descriptor.
 *
 * Done and Wait return VIP_DESCRIPTOR_ERROR with a descriptor that failed, or with NULL if the queue is
 * empty. Each Notify requests one call of its handler, on a thread of the library. A queue that has
 * a completion queue allows neither Wait nor Notify. */

VIP_RETURN VipPostSend(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor, VIP_MEM_HANDLE region);
VIP_RETURN VipSendDone(VIP_VI_HANDLE vi, VIP_DESCRIPTOR **descriptor);
VIP_RETURN VipSendWait(VIP_VI_HANDLE vi, VIP_ULONG timeout, VIP_DESCRIPTOR **descriptor);
VIP_RETURN VipSendNotify(VIP_VI_HANDLE vi, VIP_PVOID context,
                         void (*handler)(VIP_PVOID context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi,
                                         VIP_DESCRIPTOR *descriptor));
VIP_RETURN VipPostRecv(VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor, VIP_MEM_HANDLE region);
VIP_RETURN VipRecvDone(VIP_VI_HANDLE vi, VIP_DESCRIPTOR **descriptor);
VIP_RETURN VipRecvWait(VIP_VI_HANDLE vi, VIP_ULONG timeout, VIP_DESCRIPTOR **descriptor);
VIP_RETURN VipRecvNotify(VIP_VI_HANDLE vi, VIP_PVOID context,
                         void (*handler)(VIP_PVOID context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi,
                                         VIP_DESCRIPTOR *descriptor));

/* Completion queues. They grow as needed, so `entries` only has to be above zero. */

VIP_RETURN VipCreateCQ(VIP_NIC_HANDLE nic, VIP_ULONG entries, VIP_CQ_HANDLE *cq);
VIP_RETURN VipDestroyCQ(VIP_CQ_HANDLE cq);
VIP_RETURN VipResizeCQ(VIP_CQ_HANDLE cq, VIP_ULONG entries);
VIP_RETURN VipCQDone(VIP_CQ_HANDLE cq, VIP_VI_HANDLE *vi, VIP_BOOLEAN *is_recv_queue);
VIP_RETURN VipCQWait(VIP_CQ_HANDLE cq, VIP_ULONG timeout, VIP_VI_HANDLE *vi, VIP_BOOLEAN *is_recv_queue);
VIP_RETURN VipCQNotify(VIP_CQ_HANDLE cq, VIP_PVOID context,
                       void (*handler)(VIP_PVOID context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi,
                                       VIP_BOOLEAN is_recv_queue));

/* Name service. `hosts_file` is the path of a file like /etc/ethers, or NULL. */

VIP_RETURN VipNSInit(VIP_NIC_HANDLE nic, VIP_PVOID hosts_file);
/* Set address->HostAddressLen to its capacity in bytes, or to 0 if that is at least six.
 * `index` selects one of the name's addresses. */
VIP_RETURN VipNSGetHostByName(VIP_NIC_HANDLE nic, VIP_CHAR *name, VIP_NET_ADDRESS *address, VIP_ULONG index);
/* On entry, *length is the capacity of `name`. On return it is the name's length, or the required
 * capacity if the name does not fit. */
VIP_RETURN VipNSGetHostByAddr(VIP_NIC_HANDLE nic, VIP_NET_ADDRESS *address, VIP_CHAR *name,
                              VIP_ULONG *length);
VIP_RETURN VipNSShutdown(VIP_NIC_HANDLE nic);

#ifdef __cplusplus
}
#endif

#endif
