include Device.TIME

(** For {!Main}: ends the sleeps that are over. *)
val wake_sleepers : unit -> unit

(** For {!Main}: when the next sleep ends, or [max_int]. *)
val next_deadline : unit -> int
