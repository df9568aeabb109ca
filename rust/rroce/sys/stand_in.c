// SPDX-License-Identifier: GPL-2.0
/* What the stand-ins for adapters need of macros and inline functions. Only in the build for tests. */

#include <linux/dma-direct.h>
#include <linux/irq_work.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <rdma/ib_verbs.h>

static char personality[16];
module_param_string(personality, personality, sizeof(personality), 0444);
MODULE_PARM_DESC(personality, "The adapter whose limits and habits the devices take on");

const char *rgni_personality(void)
{
	return personality;
}

struct rgni_interrupt {
	struct irq_work work;
	void (*handler)(void *);
	void *context;
};

static void interrupted(struct irq_work *work)
{
	struct rgni_interrupt *interrupt = container_of(work, struct rgni_interrupt, work);

	interrupt->handler(interrupt->context);
}

/* Returns once the handler has. irq_work_sync() may sleep, and the caller is a softirq. */
void rgni_call_in_hardirq(void (*handler)(void *), void *context)
{
	struct rgni_interrupt interrupt = { IRQ_WORK_INIT_HARD(interrupted), handler, context };

	if (irqs_disabled()) {
		handler(context);
		return;
	}
	irq_work_queue(&interrupt.work);
	while (irq_work_is_busy(&interrupt.work))
		cpu_relax();
	smp_rmb();
}

/* The PCI function under a port, unless an IOMMU makes its addresses more than an offset. */
struct device *rgni_direct_dma_device(struct net_device *port)
{
	struct device *dev = port->dev.parent;

	while (dev && !dev_is_pci(dev))
		dev = dev->parent;
	return dev && !device_iommu_mapped(dev) ? dev : NULL;
}

/* Warns, and returns NULL, unless the device could reach memory at all those addresses. */
void *rgni_dma_to_virt(struct device *dev, u64 address, u32 len)
{
	phys_addr_t first = dma_to_phys(dev, address), last = first + len - !!len;

	if (WARN_ONCE(last < first || !pfn_valid(PHYS_PFN(first)) || !pfn_valid(PHYS_PFN(last)),
		      "%#llx is not a DMA address\n", address))
		return NULL;
	return phys_to_virt(first);
}

void *rgni_ib_get_drvdata(struct ib_device *device)
{
	return dev_get_drvdata(&device->dev);
}

void rgni_ib_set_drvdata(struct ib_device *device, void *data)
{
	dev_set_drvdata(&device->dev, data);
}

struct net_device *rgni_stand_in_port(int ifindex)
{
	return dev_get_by_index(&init_net, ifindex);
}
