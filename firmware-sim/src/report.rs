//! The description of a function's state that the harness prints for a failing test.

use std::fmt;

use crate::function::Function;

/// The number of decoded entries of each queue.
const MAX_ENTRIES: usize = 3;

/// Displays the counters, queues, pending interrupts and latest trace messages of a function.
pub(crate) struct FunctionReport<'a>(pub(crate) &'a Function);

fn write_list(f: &mut fmt::Formatter<'_>, label: &str, separator: &str, items: Vec<String>) -> fmt::Result {
    writeln!(f, "  {label}: {}", if items.is_empty() { "none".into() } else { items.join(separator) })
}

impl fmt::Display for FunctionReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (context, inspector) = (&self.0.context, self.0.model.inspector());
        writeln!(f, "{}: link {}", context.id(), if context.link().is_up() { "up" } else { "down" })?;
        if let Some(violation) = context.current_violation() {
            writeln!(f, "  stopped: {}: {}", violation.rule, violation.detail)?;
        }
        let (mut counters, drops) = (Default::default(), context.stats().list_drops());
        context.stats().add_to(&mut counters);
        counters.retain(|name, _| !drops.contains_key(name));
        for (label, values) in [("counters", counters), ("drops", drops)] {
            write_list(
                f,
                label,
                ", ",
                values.iter().map(|(name, count)| format!("{name} {count}")).collect(),
            )?;
        }
        for queue in inspector.into_iter().flat_map(|inspector| inspector.list_queues(context, MAX_ENTRIES)) {
            writeln!(
                f,
                "  {}: {} of {} slots posted, next slot {}",
                queue.name, queue.depth, queue.slots, queue.next
            )?;
            queue.entries.iter().try_for_each(|(slot, entry)| writeln!(f, "    slot {slot}: {entry}"))?;
        }
        let mut pending = context.interrupts().list_pending();
        pending
            .extend(inspector.into_iter().flat_map(|inspector| inspector.list_pending_interrupts(context)));
        write_list(f, "pending interrupts", "; ", pending)?;
        writeln!(
            f,
            "  end of the trace:{}",
            if context.is_strict() { "" } else { " kept only in strict mode" }
        )?;
        for (time, category, message) in context.tracer().list_history() {
            writeln!(f, "    {:.6} {category:<9} {message}", time.as_nanos() as f64 / 1e9)?;
        }
        Ok(())
    }
}
