// SPDX-License-Identifier: GPL-2.0
/*
 * Makes single LNet transfers of shapes that lnet_selftest cannot, and checks every byte around
 * them. Each write to the parameter "command" is one of:
 *
 *   layout SIZE LEAD PIECE GPU   A buffer of SIZE bytes, LEAD bytes into a page, among guard bytes.
 *                                With a PIECE, only so many bytes of each page belong to it.
 *                                With GPU, LNet gets other pages, which gpu_probe maps to these.
 *   fill OFFSET LEN              Writes the pattern there.
 *   check OFFSET LEN             Fails unless the pattern is there, and guard bytes all around.
 *   offer                        Lets a peer put to the buffer or get from it, once.
 *   wait                         Waits for that.
 *   serve                        Lets peers put to a copy of the buffer and get from it, for good.
 *   put|send|get NID OFFSET      Moves the buffer, and waits. Only "send" needs no answer.
 *   stray NID OFFSET             Like "send", but no offer matches it.
 *   flood NID COUNT              Starts so many of "send", and does not wait.
 *
 * The portal is lazy, so a PUT may come before its offer.
 */

#include <linux/module.h>
#include <linux/vmalloc.h>

#include <linux/libcfs/libcfs.h>
#include <lnet/lib-lnet.h>

#define PORTAL		49
#define REGION_SIZE	(SZ_4M + 2 * PAGE_SIZE)
#define GUARD		0xee
#define HOLLOW		0x5a

/* The hollow pages stand for those of the region, and nothing may read or write them. */
static u8 *region, *expected, *hollow;
static u32 size, lead, piece, gpu;
static struct bio_vec pieces[LNET_MAX_IOV];

static struct lnet_handle_md handle;
static bool linked;
static DECLARE_COMPLETION(unlinked);
static int status;

static u8 *served;
static struct lnet_handle_md served_handle;
static DECLARE_COMPLETION(served_unlinked);

static bool flooding;
static struct lnet_handle_md flood_handle;
static DECLARE_COMPLETION(flood_unlinked);

/* Messages of a flood that left and that failed, and whole PUTs to the served buffer. */
static atomic_t sent, failed, received;

static int show_counts(char *text, const struct kernel_param *param)
{
	return sysfs_emit(text, "%d %d %d\n", atomic_read(&sent), atomic_read(&failed),
			  atomic_read(&received));
}
module_param_call(counts, NULL, show_counts, NULL, 0444);

static unsigned int moved;
module_param(moved, uint, 0444);

static unsigned int patience = 20;
module_param(patience, uint, 0644);

static void on_event(struct lnet_event *event)
{
	if (!status)
		status = event->status;
	if (event->type != LNET_EVENT_SEND && event->type != LNET_EVENT_UNLINK)
		moved = event->mlength;
	if (event->unlinked)
		complete(&unlinked);
}

static void on_served_event(struct lnet_event *event)
{
	if (event->type == LNET_EVENT_PUT && !event->status && event->mlength == event->rlength)
		atomic_inc(&received);
	if (event->unlinked)
		complete(&served_unlinked);
}

static void on_flood_event(struct lnet_event *event)
{
	if (event->type == LNET_EVENT_SEND)
		atomic_inc(event->status ? &failed : &sent);
	if (event->unlinked)
		complete(&flood_unlinked);
}

/* The bytes of the region that matter: the buffer, and a page on either side. */
static size_t extent(void)
{
	return 2 * PAGE_SIZE + (piece ? DIV_ROUND_UP(size, piece) * PAGE_SIZE : lead + size);
}

static int paint(u8 *to, u32 offset, u32 len)
{
	if (offset > size || len > size - offset)
		return -EINVAL;
	memset(to, GUARD, extent());
	for (u32 i = 0; i < len; i++) {
		u32 at = offset + i;

		if (piece)
			at = at / piece * PAGE_SIZE + at % piece;
		to[PAGE_SIZE + lead + at] = (i * 2654435761u) >> 24;
	}
	return 0;
}

static int check(u32 offset, u32 len)
{
	int error = paint(expected, offset, len);

	if (!error && (memcmp(region, expected, extent()) || memchr_inv(hollow, HOLLOW, extent())))
		return -EBADMSG;
	return error;
}

static int set_layout(const u32 *words)
{
	if (words[0] > SZ_4M || words[1] >= PAGE_SIZE || words[2] > PAGE_SIZE - words[1] ||
	    (words[2] ? DIV_ROUND_UP(words[0], words[2]) > LNET_MAX_IOV : words[0] + words[1] > SZ_4M))
		return -EINVAL;
	size = words[0];
	lead = words[1];
	piece = words[2];
	gpu = words[3];
	return paint(region, 0, 0);
}

static struct lnet_md describe(int threshold, unsigned int options)
{
	u8 *pages = gpu ? hollow : region;
	struct lnet_md md = {
		.umd_start = pages + PAGE_SIZE + lead,
		.umd_length = size,
		.umd_threshold = threshold,
		.umd_options = options | LNET_MD_GNILND | (gpu ? LNET_MD_GPU_ADDR : 0),
		.umd_handler = on_event,
	};

	if (piece) {
		md.umd_start = pieces;
		md.umd_length = DIV_ROUND_UP(size, piece);
		md.umd_options |= LNET_MD_KIOV;
		for (u32 i = 0; i < md.umd_length; i++)
			bvec_set_page(&pieces[i], vmalloc_to_page(pages + (i + 1) * PAGE_SIZE),
				      min(piece, size - i * piece), lead);
	}
	status = 0;
	moved = 0;
	return md;
}

/* Waits for the descriptor's last event, and unlinks it after a time-out or a signal. */
static int finish(unsigned long timeout)
{
	if (!linked)
		return -EINVAL;
	linked = false;
	if (wait_for_completion_interruptible_timeout(&unlinked, timeout) > 0)
		return status;
	LNetMDUnlink(handle);
	/* LNet can hold a message for minutes, as when a peer's discovery gets no answer. */
	wait_for_completion_state(&unlinked, TASK_IDLE);
	return -ETIME;
}

static int attach(struct lnet_md *md, struct lnet_handle_md *attached)
{
	struct lnet_processid anyone = { .nid = LNET_ANY_NID, .pid = LNET_PID_ANY };
	struct lnet_me *me = LNetMEAttach(PORTAL, &anyone, 0, 0, LNET_UNLINK, LNET_INS_AFTER);

	md->umd_options |= LNET_MD_OP_PUT | LNET_MD_OP_GET | LNET_MD_MANAGE_REMOTE |
			   LNET_MD_TRUNCATE;
	return PTR_ERR_OR_ZERO(me) ?: LNetMDAttach(me, md, LNET_UNLINK, attached);
}

static int offer(void)
{
	struct lnet_md md = describe(1, 0);
	int error = attach(&md, &handle);

	linked = !error;
	return error;
}

static int serve(void)
{
	struct lnet_md md = describe(LNET_MD_THRESH_INF, 0);
	int error;

	if (served || piece)
		return -EINVAL;
	md.umd_start = kvmemdup(md.umd_start, size, GFP_KERNEL);
	md.umd_handler = on_served_event;
	error = md.umd_start ? attach(&md, &served_handle) : -ENOMEM;
	if (error)
		kvfree(md.umd_start);
	else
		served = md.umd_start;
	return error;
}

static int transfer(const char *verb, const char *nid, u32 offset)
{
	struct lnet_processid peer = { .pid = LNET_PID_LUSTRE };
	bool stray = !strcmp(verb, "stray"), answered = !stray && strcmp(verb, "send");
	struct lnet_md md = describe(1 + answered, 0);
	int error = libcfs_strnid(&peer.nid, nid) ?: LNetMDBind(&md, LNET_UNLINK, &handle);

	if (error)
		return error;
	linked = true;
	if (!strcmp(verb, "get"))
		error = LNetGet(NULL, handle, &peer, PORTAL, 0, offset, false);
	else
		error = LNetPut(NULL, handle, answered ? LNET_ACK_REQ : LNET_NOACK_REQ, &peer,
				PORTAL, stray, offset, 0);
	if (!error)
		return finish(patience * HZ);
	finish(0);
	return error;
}

/* All floods send the buffer as it lay for the first. */
static int flood(const char *nid, u32 count)
{
	struct lnet_processid peer = { .pid = LNET_PID_LUSTRE };
	struct lnet_md md = describe(LNET_MD_THRESH_INF, 0);
	int error = libcfs_strnid(&peer.nid, nid);

	md.umd_handler = on_flood_event;
	if (!error && !flooding) {
		error = LNetMDBind(&md, LNET_RETAIN, &flood_handle);
		flooding = !error;
	}
	while (!error && count--)
		error = LNetPut(NULL, flood_handle, LNET_NOACK_REQ, &peer, PORTAL, 0, 0, 0);
	return error;
}

static int run(const char *text, const struct kernel_param *param)
{
	char verb[8], nid[64];
	u32 n[4];

	if (!region)
		return -ENODEV;
	if (sysfs_streq(text, "wait"))
		return finish(patience * HZ);
	if (sscanf(text, "check %u %u", &n[0], &n[1]) == 2)
		return check(n[0], n[1]);
	if (linked)
		return -EBUSY;
	if (sysfs_streq(text, "offer"))
		return offer();
	if (sysfs_streq(text, "serve"))
		return serve();
	if (sscanf(text, "layout %u %u %u %u", &n[0], &n[1], &n[2], &n[3]) == 4)
		return set_layout(n);
	if (sscanf(text, "fill %u %u", &n[0], &n[1]) == 2)
		return paint(region, n[0], n[1]);
	if (sscanf(text, "flood %63s %u", nid, &n[0]) == 2)
		return flood(nid, n[0]);
	if (sscanf(text, "%7s %63s %u", verb, nid, &n[0]) == 3)
		return transfer(verb, nid, n[0]);
	return -EINVAL;
}
module_param_call(command, run, NULL, NULL, 0200);

static void link_hollow_pages(bool link)
{
	for (size_t at = 0; at < REGION_SIZE; at += PAGE_SIZE)
		set_page_private(vmalloc_to_page(hollow + at),
				 link ? (unsigned long)vmalloc_to_page(region + at) : 0);
}

static int __init probe_init(void)
{
	u8 *memory = vmalloc(3 * REGION_SIZE);
	int error = memory ? LNetNIInit(LNET_PID_LUSTRE) : -ENOMEM;

	if (error < 0) {
		vfree(memory);
		return error;
	}
	LNetSetLazyPortal(PORTAL);
	expected = memory + REGION_SIZE;
	hollow = memset(expected + REGION_SIZE, HOLLOW, REGION_SIZE);
	region = memory;
	link_hollow_pages(true);
	return 0;
}

static void __exit probe_exit(void)
{
	finish(0);
	if (flooding) {
		LNetMDUnlink(flood_handle);
		wait_for_completion_state(&flood_unlinked, TASK_IDLE);
		lnet_assert_handler_unused(on_flood_event);
	}
	if (served) {
		LNetMDUnlink(served_handle);
		wait_for_completion(&served_unlinked);
		lnet_assert_handler_unused(on_served_event);
		kvfree(served);
	}
	LNetClearLazyPortal(PORTAL);
	lnet_assert_handler_unused(on_event);
	LNetNIFini();
	link_hollow_pages(false);
	vfree(region);
}

module_init(probe_init);
module_exit(probe_exit);
MODULE_DESCRIPTION("Makes and checks single LNet transfers");
MODULE_LICENSE("GPL");
